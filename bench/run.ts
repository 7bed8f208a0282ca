import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Bench } from 'tinybench';
import { type Contender, median, type PeerName, type Sample } from './contender.js';
import { settleMemory } from './memory.js';
import {
  limitsContender,
  serializeContender,
  shardedContender,
  tensorkeepContender,
} from './node-contenders.js';
import { hostPeers, peerContenders } from './peer-contenders.js';
import { generate, type LeafSpec, perturb, type State, totalBytes } from './workloads.js';

export interface RunOptions {
  /** An empty directory on the disk to measure. */
  readonly directory: string;
  /** How many rounds count. One more comes first, and is reported apart. */
  readonly runs: number;
  readonly peers: readonly PeerName[];
  readonly baselines: boolean;
  readonly sharded: boolean;
  readonly note: (text: string) => void;
}

export interface ContenderResult {
  readonly name: string;
  readonly first: Sample;
  /** Of the later rounds, but for `extraMemoryBytes`: later rounds find their memory pooled. */
  readonly median: Sample;
}

function medianOf(samples: readonly Sample[]): Sample {
  const keys = (Object.keys(samples[0]) as (keyof Sample)[]).filter(
    (key) => key !== 'extraMemoryBytes',
  );
  return Object.fromEntries(
    keys.map((key) => [key, median(samples.map((sample) => sample[key] as number))]),
  );
}

async function baselinesFor(
  state: State,
  bytes: number,
  note: RunOptions['note'],
): Promise<Contender[]> {
  if (bytes > 2 ** 31 - 2 ** 26) {
    note('v8.serialize is left out: Node reads no file over 2 GiB in one piece');
    return [];
  }
  const zstd = await import('zstd-napi').catch(() =>
    note('zstd-napi is left out: its addon is not built'),
  );
  if (!zstd) return [serializeContender(state)];
  const compress = (buffer: Buffer): Buffer => zstd.compress(buffer, { compressionLevel: 1 });
  return [
    serializeContender(state),
    serializeContender(state, { compress, decompress: zstd.decompress }),
  ];
}

export async function runWorkload(
  specs: readonly LeafSpec[],
  options: RunOptions,
): Promise<ContenderResult[]> {
  const state = generate(specs);
  const ours = tensorkeepContender(state, 'copy');
  const samples = new Map<Contender, Sample[]>();
  const contenders = [
    ours,
    tensorkeepContender(state, 'borrow'),
    limitsContender(state, () => samples.get(ours)?.[0].storedBytes ?? 0),
    ...(options.sharded ? [shardedContender(state)] : []),
    ...(options.baselines ? await baselinesFor(state, totalBytes(specs), options.note) : []),
    ...options.peers.flatMap((peer) => peerContenders(hostPeers[peer], specs)),
  ];
  const beforeEach = async (): Promise<void> => {
    perturb(state);
    await settleMemory(state);
  };
  return runInTurns(contenders, { ...options, beforeEach }, samples);
}

/** In turns, so that a machine whose speed drifts treats them alike. `samples` is filled as they go. */
export async function runInTurns(
  contenders: readonly Contender[],
  options: Pick<RunOptions, 'directory' | 'runs'> & { beforeEach(): Promise<void> },
  samples = new Map<Contender, Sample[]>(),
): Promise<ContenderResult[]> {
  const path = join(options.directory, 'checkpoint');
  const bench = new Bench({ iterations: 1, time: 0, warmup: false, throws: true });
  for (const contender of contenders) {
    const taken: Sample[] = [];
    samples.set(contender, taken);
    bench.add(
      contender.name,
      async () => taken.push(await contender.round(path, taken.length === 0)),
      {
        async: true,
        beforeEach: options.beforeEach,
        afterEach: () => rm(path, { recursive: true, force: true }),
      },
    );
  }
  try {
    for (let round = 0; round <= options.runs; round++) {
      bench.reset();
      await bench.run();
    }
  } finally {
    for (const contender of contenders) contender.close?.();
  }
  return [...samples].map(([{ name }, [first, ...later]]) => ({
    name,
    first,
    median: medianOf(later),
  }));
}
