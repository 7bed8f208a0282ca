// Adam with its two moments parked outside device memory, beside the same run with nothing parked.
// Usage: node examples/offload.js [side of each of the 64 matrices]
import { isDeepStrictEqual } from 'node:util';
import {
  cpuDevices,
  deviceGet,
  devicePut,
  dispose,
  memoryStats,
  tensor,
  walkOffloaded,
} from 'tensorkeep';

const side = Number(process.argv[2] ?? 512);
const steps = 5;
const zeros = () =>
  Array.from({ length: 64 }, () => tensor(new Float32Array(side * side), { shape: [side, side] }));
const dataOf = (leaf) => leaf.shards[0].data;

/** The gradient of the squared distance from a fixed pattern. */
function computeGradients(params, gradients) {
  params.forEach((leaf, layer) => {
    const [p, g] = [dataOf(leaf), dataOf(gradients[layer])];
    for (let i = 0; i < p.length; i++) g[i] = p[i] - ((i + layer) % 7);
  });
}

function adamUpdate([p, g, m, v], step) {
  const rate = (0.1 * Math.sqrt(1 - 0.999 ** step)) / (1 - 0.9 ** step);
  for (let i = 0; i < p.length; i++) {
    m[i] = 0.9 * m[i] + 0.1 * g[i];
    v[i] = 0.999 * v[i] + 0.001 * g[i] * g[i];
    p[i] -= (rate * m[i]) / (Math.sqrt(v[i]) + 1e-8);
  }
}

async function train(device, momentsKind) {
  const [params, gradients] = await devicePut([zeros(), zeros()], device);
  const [m, v] = await devicePut(
    [zeros(), zeros()],
    params[0].sharding.withMemoryKind(momentsKind),
  );
  const times = [];
  for (let step = 1; step <= steps; step++) {
    const start = performance.now();
    computeGradients(params, gradients);
    await walkOffloaded([params, gradients, m, v], (leaves) =>
      adamUpdate(leaves.map(dataOf), step),
    );
    times.push(performance.now() - start);
  }
  const stepMs = times.sort((a, b) => a - b)[steps >> 1];
  const { peak } = memoryStats().devices[device.id].device;
  console.log(
    `Moments in ${momentsKind}: ${(peak / 1e6).toFixed(1)} MB of device memory at most, ${stepMs.toFixed(0)} ms a step`,
  );
  const result = await deviceGet({ params, m, v });
  dispose([params, gradients, m, v]);
  return { result, peak };
}

// A device for each run, so that each has a peak of its own.
const devices = cpuDevices(3);
const plain = await train(devices[0], 'device');
const parked = [await train(devices[1], 'unpinned_host'), await train(devices[2], 'disk')];
if (!parked.every(({ result }) => isDeepStrictEqual(result, plain.result)))
  throw new Error('The results differ');
const saving = 1 - Math.max(...parked.map(({ peak }) => peak)) / plain.peak;
console.log(`The results are identical, with ${Math.floor(100 * saving)}% less device memory.`);
