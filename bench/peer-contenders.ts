import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { thisPackage } from '../lib/base/package.js';
import { CheckpointError } from '../lib/index.js';
import type { Contender, PeerName } from './contender.js';
import type { LeafSpec } from './workloads.js';

/** How a peer is run. */
export interface PeerProgram {
  /** As bench/peers/setup names it. */
  readonly environment: string;
  readonly script: string;
  /** With its defaults, and in the best mode that it documents. */
  readonly modes: readonly string[];
}

export const hostPeers: Record<PeerName, PeerProgram> = {
  orbax: { environment: 'jax', script: 'peer.py', modes: ['orbax', 'orbax, jax.Array'] },
  flax: { environment: 'jax', script: 'peer.py', modes: ['flax'] },
  safetensors: { environment: 'jax', script: 'peer.py', modes: ['safetensors'] },
  pytorch: { environment: 'torch', script: 'peer.py', modes: ['pytorch', 'pytorch, tuned'] },
};

export function pythonOf(environment: string): string {
  const peers = process.env.TENSORKEEP_PEERS ?? join(tmpdir(), 'tensorkeep-peers');
  const python = join(peers, environment, 'bin', 'python');
  if (existsSync(python)) return python;
  throw new CheckpointError(
    'NOT_FOUND',
    `There is no ${python}; install it with bench/peers/setup ${environment}`,
  );
}

/** A peer's modes, in a process of its own that keeps its copy of the workload from round to round. */
export function peerContenders(
  { environment, script, modes }: PeerProgram,
  specs: readonly LeafSpec[],
): Contender[] {
  const file = join(thisPackage().directory, 'bench', 'peers', script);
  const child = spawn(pythonOf(environment), ['-B', file], { stdio: ['pipe', 'pipe', 'inherit'] });
  const replies = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  child.stdin.on('error', () => {}); // A peer that died is noticed by its silence.
  return modes.map((name, nth) => ({
    name,
    async round(path, isFirst) {
      // Only now, so that it does not compete with another contender's round.
      if (isFirst && nth === 0) child.stdin.write(`${JSON.stringify(specs)}\n`);
      child.stdin.write(`${JSON.stringify([name, path])}\n`);
      const reply = await replies.next();
      if (reply.done) throw new CheckpointError('IO', `The peer ${name} ended without an answer`);
      return JSON.parse(reply.value);
    },
    close: () => child.kill(),
  }));
}
