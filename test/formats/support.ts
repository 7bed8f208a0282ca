import { execFileSync } from 'node:child_process';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Tensor } from 'tensorkeep';
import { describe } from '../orbax/python.js';
import { root } from '../support/child.js';

const peers = process.env.TENSORKEEP_PEERS ?? join(tmpdir(), 'tensorkeep-peers');

export const fixtures = join(root, 'test/formats/fixtures');

/** Calls a function of writers.py. Fails if bench/peers/setup has not installed the writers. */
export function python(name, args) {
  const output = execFileSync(
    join(peers, 'jax/bin/python'),
    [join(root, 'test/formats/writers.py'), name],
    {
      input: JSON.stringify(args),
      maxBuffer: 2 ** 28,
    },
  );
  return JSON.parse(output.toString());
}

/** As writers.py describes a tree. */
export const describeTree = (tree) =>
  JSON.parse(
    JSON.stringify(tree, (_, value) => (value instanceof Tensor ? describe(value) : value)),
  );
