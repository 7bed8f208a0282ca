import { elementCount } from '../lib/base/shape.js';
import type { Tensor } from '../lib/index.js';
import type { Contender, PeerName, Sample } from './contender.js';
import { startPython } from './python.js';
import type { State } from './workloads.js';

/** How a peer is run. */
export interface PeerProgram {
  /** The environment's name in bench/peers/setup. */
  readonly environment: string;
  readonly script: string;
  /** The peer with its defaults, and then in the best mode that it documents. */
  readonly modes: readonly string[];
}

export const hostPeers: Record<PeerName, PeerProgram> = {
  orbax: { environment: 'jax', script: 'peer.py', modes: ['orbax', 'orbax, jax.Array'] },
  flax: { environment: 'jax', script: 'peer.py', modes: ['flax'] },
  safetensors: { environment: 'jax', script: 'peer.py', modes: ['safetensors'] },
  pytorch: { environment: 'torch', script: 'peer.py', modes: ['pytorch', 'pytorch, tuned'] },
};

/** Peers get a tensor's bytes as elements of 1, 2 or 4 bytes, which all of them can store. */
function layoutOf(leaf: Tensor): { shape: readonly number[]; width: number } {
  const itemSize = leaf.data.byteLength / elementCount(leaf.shape);
  return itemSize > 4
    ? { shape: [...leaf.shape, itemSize / 4], width: 4 }
    : { shape: leaf.shape, width: itemSize };
}

/** A peer's modes, in a process of its own that keeps its copy of the state from round to round. */
export function peerContenders(
  { environment, script, modes }: PeerProgram,
  state: State,
): Contender[] {
  const python = startPython(environment, script);
  // Orbax refuses empty arrays.
  const leaves = Object.values(state).filter(({ data }) => data.length > 0);
  return modes.map((name, nth) => ({
    name,
    async round(path, isFirst) {
      if (isFirst && nth === 0)
        await python.ask(
          leaves.map(layoutOf),
          leaves.map(({ data }) => data),
        );
      return python.ask<Sample>([name, path]);
    },
    close: python[Symbol.dispose],
  }));
}
