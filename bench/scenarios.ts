import { codec } from './codec.js';
import type { Scenario } from './contender.js';
import { diff } from './diff.js';
import { gpu } from './gpu.js';
import { incremental } from './incremental.js';
import { kinds } from './kinds.js';
import { loop } from './loop.js';
import { mmap } from './mmap.js';
import { rows } from './rows.js';
import { swap } from './swap.js';
import { threads } from './threads.js';

/** The cases that have a report of their own, each with its explanation in `--help`. */
export const scenarios: Record<string, { run: Scenario; description: string }> = {
  kinds: { run: kinds, description: 'the cost of each dtype, and of pruned or repeated data' },
  codec: { run: codec, description: 'compression on one thread, beside Blosc2' },
  threads: { run: threads, description: 'all threads against one; best with --dir on a tmpfs' },
  loop: { run: loop, description: 'how much saves slow a training loop down, by snapshot mode' },
  incremental: { run: incremental, description: "a manager's steps, with 95% of adam frozen" },
  diff: { run: diff, description: 'tensorkeep diff of two such steps' },
  swap: { run: swap, description: "a server's hot swap to such a step, beside a restore" },
  mmap: { run: mmap, description: "mapping a model's file, beside safetensors and torch.load" },
  rows: { run: rows, description: 'rows of an embedding, beside readSync and safetensors' },
  gpu: { run: gpu, description: 'adam on the first CUDA GPU, by snapshot mode' },
};
