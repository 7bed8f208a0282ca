import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { root } from '../support/child.js';

const peers = process.env.TENSORKEEP_PEERS ?? join(tmpdir(), 'tensorkeep-peers');

/** Runs a script of this directory with real Orbax. Fails if bench/peers/setup has not installed that. */
export function pythonScript(script, args, input = '', env = {}) {
  const output = execFileSync(
    join(peers, 'jax/bin/python'),
    [join(root, 'test/orbax', script), ...args],
    { input, env: { ...process.env, JAX_PLATFORMS: 'cpu', ...env }, maxBuffer: 2 ** 28 },
  );
  return JSON.parse(output.toString());
}

/** Calls a function of peer.py. */
export const python = (name, args, env = {}) =>
  pythonScript('peer.py', [name], JSON.stringify(args), env);

/** As peer.py describes an array. */
export function describe({ dtype, shape, data }) {
  const digest = createHash('sha1')
    .update(new Uint8Array(data.buffer, data.byteOffset, data.byteLength))
    .digest('hex');
  return `${dtype}[${shape.join(', ')}] ${digest}`;
}
