import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { CheckpointError } from '../lib/index.js';
import type { Contender } from './contender.js';
import type { LeafSpec } from './workloads.js';

/** The Python environment of each peer, as bench/peers/setup names them. */
const environments = { orbax: 'jax', flax: 'jax', safetensors: 'jax', pytorch: 'torch' } as const;

export type PeerName = keyof typeof environments;
export const peerNames = Object.keys(environments) as PeerName[];

/** The ways in which a peer is run: with its defaults, and in the best mode that it documents. */
export const modesOf = (peer: PeerName): string[] =>
  ({ orbax: ['orbax', 'orbax, jax.Array'], pytorch: ['pytorch', 'pytorch, tuned'] })[
    peer as string
  ] ?? [peer];

// This module runs from dist/bench/.
const script = fileURLToPath(new URL('../../bench/peers/peer.py', import.meta.url));

export function pythonOf(peer: PeerName, peersDirectory: string): string {
  const python = join(peersDirectory, environments[peer], 'bin', 'python');
  if (existsSync(python)) return python;
  throw new CheckpointError(
    'NOT_FOUND',
    `There is no ${python}; install the peers with bench/peers/setup`,
  );
}

/** A peer's modes, in a process of its own that keeps its copy of the workload from round to round. */
export function peerContenders(
  peer: PeerName,
  python: string,
  specs: readonly LeafSpec[],
): Contender[] {
  const child = spawn(python, [script], { stdio: ['pipe', 'pipe', 'inherit'] });
  const replies = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  child.stdin.on('error', () => {}); // A peer that died is noticed by its silence.
  return modesOf(peer).map((name, nth) => ({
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
