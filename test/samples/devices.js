import {
  configure,
  cpuDevices,
  deviceGet,
  devicePut,
  Mesh,
  restore,
  runOn,
  save,
  tensor,
  walkOffloaded,
} from 'tensorkeep';

const hostTensor = tensor(new Float32Array(16), { shape: [4, 4] });
const { path } = await save('runs/a', { w: hostTensor });
const other = new Mesh(cpuDevices(4), { model: 4 }).sharding('model');
const [sharding, m0, v0] = [
  other,
  { w: hostTensor },
  { w: tensor(new Float32Array(16), { shape: [4, 4] }) },
];
const [params, gradients] = [await devicePut(m0, other), await devicePut(m0, other)];
const adamUpdate = (..._leaves) => {};
