// The libFuzzer target for ONNX.
import { fuzzerOf } from './foreign.js';

export const fuzz = fuzzerOf('onnx');
