import { codec } from './codec.js';
import { dispatch } from './dispatch.js';
import { incremental, steps, sweep } from './manager-scenarios.js';
import { safetensors } from './safetensors.js';

export const scenarios = { codec, dispatch, incremental, sweep, steps, safetensors };
