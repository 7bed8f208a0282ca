// The libFuzzer target for TensorFlow.js's manifests and shards.
import { fuzzerOf } from './foreign.js';

export const fuzz = fuzzerOf('tfjs');
