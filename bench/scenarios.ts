import { dispatch } from './dispatch.js';
import { incremental, steps, sweep } from './manager-scenarios.js';

export const scenarios = { dispatch, incremental, sweep, steps };
