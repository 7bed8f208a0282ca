import { tensor } from 'tensorkeep';

Object.assign(process.env, { RANK: '0', WORLD_SIZE: '1' });
const [weights, position] = [tensor(new Float32Array(16), { shape: [4, 4] }), 100];
