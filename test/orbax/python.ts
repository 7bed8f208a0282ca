import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { root } from '../support/child.js';

const peers = process.env.TENSORKEEP_PEERS ?? join(tmpdir(), 'tensorkeep-peers');

/** Calls a function of peer.py with real Orbax. Fails if bench/peers/setup has not installed that. */
export function python(name, args, env = {}) {
  const output = execFileSync(
    join(peers, 'jax/bin/python'),
    [join(root, 'test/orbax/peer.py'), name],
    {
      input: JSON.stringify(args),
      env: { ...process.env, JAX_PLATFORMS: 'cpu', ...env },
      maxBuffer: 2 ** 28,
    },
  );
  return JSON.parse(output.toString());
}

/** As peer.py describes an array. */
export function describe({ dtype, shape, data }) {
  const digest = createHash('sha1')
    .update(new Uint8Array(data.buffer, data.byteOffset, data.byteLength))
    .digest('hex');
  return `${dtype}[${shape.join(', ')}] ${digest}`;
}
