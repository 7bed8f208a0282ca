// The libFuzzer target for pickles and PyTorch's two layouts.
import { fuzzerOf } from './foreign.js';

export const fuzz = fuzzerOf('pytorch');
