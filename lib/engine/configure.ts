import { isDeepStrictEqual } from 'node:util';
import { CheckpointError } from '../base/error.js';
import { anInteger, checkOptions, isIntegerIn, type Rule } from '../base/options.js';
import { callEngine, engine } from './engine.js';
import { Operation } from './operation.js';

/** These are the options of {@link configure}. The defaults respect the limits of a cgroup. */
export interface EngineOptions {
  /**
   * How many threads copy and compress. Give fewer to leave cores to your loop; I/O threads are
   * extra. By default one for each usable core or each entry of `cores`, up to 32.
   */
  readonly threads?: number;
  /**
   * The cores that all the engine's threads are kept on (Linux and Windows). By default `[]`, which
   * means any.
   */
  readonly cores?: readonly number[];
  /**
   * The most bytes for [snapshots and buffers](docs/api.md#memory), at least 16 MiB. A larger state
   * streams through the budget, and `save` blocks until the rest fits. By default a quarter of
   * memory.
   */
  readonly memoryBudget?: number;
  /**
   * Memory for snapshots to allocate now and keep, as far as the budget allows, so that the first
   * save blocks no longer than later ones. Give the size of the state, or of its checkpoint. By
   * default 0.
   */
  readonly reserveBytes?: number;
  /**
   * How long an idle engine keeps its memory beyond `reserveBytes`, since copying into fresh pages
   * is slower. By default twice the usual pause between saves, from 30 seconds to an hour.
   */
  readonly idleTimeoutMs?: number;
  /** The most bytes of each CUDA GPU that `snapshot: 'device'` takes. By default a quarter of its memory. */
  readonly deviceSnapshotBudget?: number;
}

export const aCoreList: Rule = [
  'an array of core numbers',
  (value) => Array.isArray(value) && [...value].every((core) => isIntegerIn(core, 0)),
];

export function checkCores(cores: readonly number[]): void {
  const allowed = engine().status().allowedCores;
  const refused = cores.find((core) => !allowed.includes(core));
  if (refused === undefined) return;
  throw allowed.length === 0
    ? new CheckpointError('UNSUPPORTED', 'Threads cannot be kept on chosen cores on this system')
    : new CheckpointError(
        'INVALID_ARGUMENT',
        `Core ${refused} is not one of this process's cores: ${allowed.join(', ')}`,
      );
}

/**
 * Sets up the engine, which all threads of the process share. Options that are left out stay as
 * they are. A change blocks until the work that was running at the call has ended; other threads
 * may start more meanwhile.
 *
 * @throws `INVALID_ARGUMENT` The running work needs the calling thread, as a save of WebGPU buffers
 *   does, or the caller is a function that {@link runOn} has dispatched.
 * @example
 * configure({ threads: 2, memoryBudget: 256 * 2 ** 20 });
 * memoryStats().budget; // => 256 * 2 ** 20
 */
export function configure(options: EngineOptions): void {
  checkOptions('configure()', options, {
    threads: anInteger(1, 1024),
    cores: aCoreList,
    memoryBudget: anInteger(engine().minMemoryBudget),
    reserveBytes: anInteger(0),
    idleTimeoutMs: anInteger(0, 2 ** 40),
    deviceSnapshotBudget: anInteger(0),
  });
  checkCores(options.cores ?? []);
  const current = engine().status().settings;
  const given = Object.entries(options).filter(([, value]) => value !== undefined);
  const wanted = { ...current, ...Object.fromEntries(given) };
  if (options.cores?.length && options.threads === undefined)
    wanted.threads = new Set(options.cores).size;
  if (isDeepStrictEqual(wanted, current)) return;
  const context = 'Cannot configure the engine';
  const handle = callEngine(context, (addon) => addon.barrier());
  const barrier = handle === undefined ? undefined : new Operation({ context }, () => handle);
  try {
    barrier?.blockUntil('done');
  } finally {
    barrier?.abort();
  }
  callEngine(context, (addon) => addon.configure(wanted));
}
