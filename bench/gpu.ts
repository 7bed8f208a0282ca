import { rm } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { callerError } from '../lib/base/error.js';
import { byteSize } from '../lib/base/shape.js';
import { formatBytes, formatTable } from '../lib/base/text.js';
import { addonFiles } from '../lib/engine/engine.js';
import {
  CheckpointError,
  type CommitFuture,
  configure,
  cudaDevices,
  type Device,
  deviceGet,
  dispose,
  memoryStats,
  restore,
  save,
  tensorFromCuda,
} from '../lib/index.js';
import type { Contender, PeerName, Scenario } from './contender.js';
import { timeLost } from './lost.js';
import { settleMemory } from './memory.js';
import { arraysOf, checkEqual, timeColdRestore } from './node-contenders.js';
import { type PeerProgram, peerContenders } from './peer-contenders.js';
import { checkInstalled } from './python.js';
import { milliseconds, ratio } from './report.js';
import { timed } from './rounds.js';
import { type ContenderResult, runInTurns } from './run.js';
import { generate, type LeafSpec, leafSpecs, type State, totalBytes } from './workloads.js';

const modes = ['copy', 'borrow', 'device'] as const;
const columns = ['lostMs', 'blockedMs', 'durableMs', 'restoreMs', 'restoreIntoMs'] as const;

const gpuPeers: Partial<Record<PeerName, PeerProgram>> = {
  orbax: { environment: 'jax-cuda', script: 'gpu_peer.py', modes: ['orbax'] },
  pytorch: {
    environment: 'torch-cuda',
    script: 'gpu_peer.py',
    modes: ['pytorch', 'pytorch, tuned'],
  },
};

/** See native/probe/gpu_loop.h. */
interface GpuLoop {
  readonly state: bigint;
  readonly stream: bigint;
  readonly isDouble: boolean;
  operate(): void;
  startClearing(): void;
  copyToPinned(): void;
  close(): void;
}

function newGpuLoop(ordinal: number, stateBytes: number): GpuLoop {
  const [file] = addonFiles('gpu_probe');
  if (file === undefined)
    throw new CheckpointError(
      'UNSUPPORTED',
      'This copy of tensorkeep has no gpu_probe.node for this system',
    );
  try {
    return createRequire(import.meta.url)(file).newGpuLoop(ordinal, stateBytes);
  } catch (error) {
    throw callerError('Cannot set up the GPU', error);
  }
}

/** A state in one allocation that is not the engine's, with a stream that works on it. */
function openLoop(gpu: Device, specs: readonly LeafSpec[]) {
  const { state, stream, close, ...loop } = newGpuLoop(gpu.ordinal, totalBytes(specs));
  let pointer = state;
  const wrap = ({ name, shape, dtype }: LeafSpec) => {
    const leaf = tensorFromCuda([{ pointer, stream }], { shape, dtype, sharding: gpu });
    pointer += BigInt(byteSize(leaf));
    return [name, leaf] as const;
  };
  return { ...loop, tree: Object.fromEntries(specs.map(wrap)), [Symbol.dispose]: close };
}

type Loop = ReturnType<typeof openLoop>;

function snapshotContender(snapshot: (typeof modes)[number], loop: Loop, state: State): Contender {
  const name = `tensorkeep, ${snapshot}`;
  const { tree } = loop;
  const check = async (found: unknown): Promise<void> =>
    checkEqual(name, arraysOf(state), arraysOf((await deviceGet(found)) as State));
  const saveAnew = async <T>(
    path: string,
    beside: (start: () => CommitFuture) => T,
  ): Promise<T> => {
    await rm(path, { recursive: true, force: true });
    let commit: CommitFuture | undefined;
    const result = beside(() => {
      commit = save(path, tree, { snapshot });
      return commit;
    });
    await commit;
    return result;
  };
  return {
    name,
    async round(path) {
      const { blockedMs, totalMs } = await save(path, tree, { snapshot });
      const lostMs = await saveAnew(path, (start) =>
        timeLost(() => {
          const commit = start();
          return () => commit.state !== 'pending';
        }, loop.operate),
      );
      // The state is wiped as early as the mode allows, so only an exact snapshot brings it back.
      await saveAnew(path, (start) => {
        start().releasedSync();
        loop.startClearing();
      });
      const [restoreMs, fresh] = await timeColdRestore(path, state, () =>
        restore(path, { like: tree }),
      );
      await check(fresh);
      dispose(fresh);
      const [restoreIntoMs] = await timeColdRestore(path, state, () =>
        restore(path, { into: tree }),
      );
      await check(tree);
      return { blockedMs, durableMs: totalMs, lostMs, restoreMs, restoreIntoMs };
    },
  };
}

function plainContender(loop: Loop): Contender {
  return {
    name: 'plain pinned copy',
    async round() {
      const [ms] = await timed(loop.copyToPinned);
      return { blockedMs: ms, lostMs: ms };
    },
  };
}

function formatResults(results: readonly ContenderResult[]): string {
  const plain = results[modes.length].median;
  return [
    formatTable([
      ['', 'lost', 'blocked', 'durable', 'restore', 'into', '1st blocked'],
      ...results.map(({ name, first, median }) => [
        first.onGpu === 0 ? `${name} (FOUND NO GPU)` : name,
        ...[...columns.map((key) => median[key]), first.blockedMs].map(milliseconds),
      ]),
    ]),
    '"lost" is the time that a loop on the GPU loses to one save, background work included.',
    '"1st blocked" is not like for like: tensorkeep has saved before and has reserveBytes, while peers start cold.',
    `Every restore by tensorkeep was exact. Against the plain copy, a loop loses ${modes
      .map((mode, i) => `${ratio(results[i].median.lostMs, plain.lostMs)} with ${mode}`)
      .join(', ')}.`,
  ].join('\n');
}

/** Saves and restores of `adam` on the first CUDA GPU, in each snapshot mode. */
export const gpu: Scenario = async ({ directory, runs, size, peers }) => {
  const [device] = cudaDevices();
  if (!device)
    throw new CheckpointError('UNSUPPORTED', 'There is no CUDA GPU; see what nvidia-smi says');
  const programs = peers.flatMap((peer) => gpuPeers[peer] ?? []);
  for (const { environment } of programs) checkInstalled(environment); // Fails now, and not after minutes.
  const specs = leafSpecs('adam', size);
  const bytes = totalBytes(specs);
  const state = generate(specs);
  using loop = openLoop(device, specs);
  const source = join(directory, 'source');
  await save(source, state);
  await restore(source, { into: loop.tree });
  await rm(source, { recursive: true });
  configure({ reserveBytes: bytes });

  const results = await runInTurns(
    [
      ...modes.map((mode) => snapshotContender(mode, loop, state)),
      plainContender(loop),
      ...programs.flatMap((program) => peerContenders(program, state)),
    ],
    { directory, runs, beforeEach: () => settleMemory(state) },
  );
  const spareBytes = memoryStats().deviceSnapshots[device.id].pooled;
  configure({ reserveBytes: 0 });
  const figures = results.flatMap(({ name, median }) =>
    Object.entries(median).map(([key, value]) => [`${name}: ${key}`, value]),
  );
  return {
    figures: { bytes, spareBytes, isDouble: Number(loop.isDouble), ...Object.fromEntries(figures) },
    summary: [
      `adam, ${formatBytes(bytes)}, on ${device.id}, with ${formatBytes(spareBytes)} of spare memory`,
      ...(loop.isDouble
        ? ['THE DRIVER IS THE TEST DOUBLE: these times say nothing about any GPU.']
        : []),
      formatResults(results),
    ].join('\n'),
  };
};
