import { busy } from './busy.js';
import { cluster } from './cluster.js';
import { dispatch } from './dispatch.js';
import { gpu } from './gpu.js';
import { handle } from './handle.js';
import { http } from './http.js';
import { kinds } from './kinds.js';
import { loop } from './loop.js';
import { incremental, steps, sweep } from './manager-scenarios.js';
import { mmap } from './mmap.js';
import { pytorch } from './pytorch.js';
import { rows } from './rows.js';
import { rules } from './rules.js';
import { divergence, gc, history, restarts } from './run-scenarios.js';
import { safetensors } from './safetensors.js';
import { swap } from './swap.js';
import { threads } from './threads.js';

export const scenarios = {
  kinds,
  loop,
  busy,
  gpu,
  threads,
  dispatch,
  incremental,
  sweep,
  steps,
  restarts,
  swap,
  divergence,
  history,
  gc,
  cluster,
  safetensors,
  pytorch,
  mmap,
  rules,
  http,
  handle,
  rows,
};
