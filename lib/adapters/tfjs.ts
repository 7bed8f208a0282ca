export { tfjsAdapter } from './tfjs/adapter.js';
export { checkpointHandler, modelJsonHandler } from './tfjs/handlers.js';
export { TrainState } from './tfjs/train-state.js';
