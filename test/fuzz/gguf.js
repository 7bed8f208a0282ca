// The libFuzzer target for GGUF.
import { fuzzerOf } from './foreign.js';

export const fuzz = fuzzerOf('gguf');
