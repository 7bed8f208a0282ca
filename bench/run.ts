import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { configure } from '../lib/index.js';
import { baselineContenders } from './baselines.js';
import type { Contender, PeerName, Sample } from './contender.js';
import { settleMemory } from './memory.js';
import { limitsContender, tensorkeepContender, timeSave } from './node-contenders.js';
import { hostPeers, peerContenders } from './peer-contenders.js';
import { type Measured, measureInTurns } from './rounds.js';
import { bytesOf, type State, type Workload } from './workloads.js';

export interface RunOptions {
  /** An empty directory on the disk to measure. */
  readonly directory: string;
  /** How many rounds count. One more comes first, and is reported apart. */
  readonly runs: number;
  readonly peers: readonly PeerName[];
  readonly baselines: boolean;
}

type TurnOptions = Pick<RunOptions, 'directory' | 'runs'> & { beforeEach(): Promise<void> };

export type ContenderResult = Measured<Sample>;

/** The first three results are those of `copy`, `borrow` and the machine's limits. */
export async function runWorkload(
  { state, change, contenders }: Workload,
  options: RunOptions,
): Promise<ContenderResult[]> {
  const ours = tensorkeepContender(state, 'copy');
  let storedBytes = 0;
  const round: Contender['round'] = async (path, isFirst) => {
    const sample = await ours.round(path, isFirst);
    storedBytes = sample.storedBytes as number;
    return sample;
  };
  const beforeEach = (): Promise<void> => {
    change?.(state);
    return settleMemory(state);
  };
  const [copy, ...others] = await runInTurns(
    [
      { ...ours, round },
      tensorkeepContender(state, 'borrow'),
      limitsContender(state, () => storedBytes),
      ...contenders,
      ...(options.baselines ? baselineContenders(state) : []),
      ...options.peers.flatMap((peer) => peerContenders(hostPeers[peer], state)),
    ],
    { ...options, beforeEach },
  );
  const reservedMs = await timeReserved(state, { ...options, beforeEach });
  return [{ ...copy, median: { ...copy.median, reservedMs } }, ...others];
}

/** Times saves after `reserveBytes`. Their rounds come apart, since each empties the engine's pool. */
async function timeReserved(state: State, options: TurnOptions): Promise<number | undefined> {
  const beforeEach = (): Promise<void> => {
    configure({ reserveBytes: bytesOf(state) });
    return options.beforeEach();
  };
  const round = (path: string): Promise<Sample> =>
    timeSave(path, state, 'copy', false).finally(() => configure({ reserveBytes: 0 }));
  const [{ median }] = await runInTurns([{ name: 'reserved', round }], { ...options, beforeEach });
  return median.blockedMs;
}

/** Gives each contender the same path in its turn, and closes all of them at the end. */
export async function runInTurns(
  contenders: readonly Contender[],
  options: TurnOptions,
): Promise<ContenderResult[]> {
  const path = join(options.directory, 'checkpoint');
  const measurements = contenders.map(({ name, round }) => ({
    name,
    async round(isFirst: boolean): Promise<Sample> {
      await options.beforeEach();
      const { extraMemoryBytes, ...sample } = await round(path, isFirst);
      await rm(path, { recursive: true, force: true });
      // Later rounds find their memory pooled.
      return isFirst ? { ...sample, extraMemoryBytes } : sample;
    },
  }));
  try {
    return await measureInTurns(measurements, options.runs);
  } finally {
    for (const contender of contenders) contender.close?.();
  }
}
