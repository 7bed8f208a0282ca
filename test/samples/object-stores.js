import { save } from 'tensorkeep';

const state = { w: new Float32Array(4) };
const trainMore = (_state) => {};
