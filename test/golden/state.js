// The tree in the golden checkpoints. It must never change: add another for a new format version.
import { registerClass, tensor } from 'tensorkeep';
import { noise, storage } from '../support/values.js';

export class Counter {
  constructor(counts) {
    this.counts = counts;
  }
}
registerClass(Counter, {
  name: 'Counter',
  save: ({ counts }) => counts,
  restore: (counts) => new Counter(counts),
});

const ofDType = ([dtype, [Class, parts = 1]], seed) => {
  const bytes = noise(6 * parts * Class.BYTES_PER_ELEMENT, seed).map((byte) =>
    dtype === 'bool' ? byte & 1 : byte,
  );
  return [dtype, tensor(new Class(bytes.buffer), { shape: [2, 3], dtype })];
};

const sparse = [1];
sparse[2] = 3;

export const metadata = { note: 'golden', loss: Number.NaN };

export const state = {
  dtypes: Object.fromEntries(Object.entries(storage).map(ofDType)),
  codecs: {
    planes: new Uint32Array(noise(8000).buffer).map((word) => word & 0x03ffffff),
    verbatim: noise(500),
    chunks: tensor(
      Int32Array.from({ length: 1031 * 1021 }, (_, i) => i % 1000),
      { shape: [1031, 1021] },
    ),
    counter: Int32Array.from({ length: 131_073 }, (_, i) => i),
  },
  kinds: [
    Buffer.from('abc'),
    noise(4).buffer,
    new DataView(noise(4).buffer),
    new Uint8ClampedArray(2),
    new Float64Array(0),
  ],
  values: [
    null,
    undefined,
    true,
    7,
    -0,
    0.5,
    Number.NaN,
    -Infinity,
    -(2n ** 70n),
    'é\ud800',
    new Date(0),
    sparse,
  ],
  containers: [
    {},
    [],
    Object.create(null),
    new Set([1, 'a']),
    new Map([[1, 2]]),
    new Map([[[1], noise(2)]]),
  ],
  instance: new Counter(new Uint32Array([1, 2])),
  'a.b': noise(1, 1),
  a: { b: noise(1, 2), '': 1, '/': 2 },
};

/** Saved with its columns cut in two, and replicated. */
export const shardedState = {
  even: tensor(new Float32Array(noise(4 * 40 * 60).buffer), { shape: [40, 60] }),
  uneven: tensor(noise(3 * 2063), { shape: [3, 2063] }),
};

/** Step 2 inherits a data file from step 1, with a chunk in it that is no longer used. */
export function runState(step) {
  const frozen = noise(6000);
  return { hot: noise(1500, 1 + step), frozen, tied: frozen, equal: noise(6000) };
}

/** Two processes saved it, with `w` cut in two. Its top bytes are skewed, as exponents are. */
export const clusterState = {
  w: tensor(
    new Uint32Array(noise(4 * 4001).buffer).map(
      (word) => (word & 0x80ffffff) | ((60 - Math.clz32(Math.imul(word, 0x9e3779b1))) << 24),
    ),
  ),
  step: 3,
};

export const ownState = (rank) => ({
  key: Uint32Array.of(rank, 7),
  files: Array(rank).fill('a'),
  counter: new Counter(rank),
});
