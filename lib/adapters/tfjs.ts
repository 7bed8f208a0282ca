export { tfjsAdapter } from './tfjs/adapter.js';
export { TrainState } from './tfjs/train-state.js';
