import { tensor } from 'tensorkeep';
import { noise, randomWords, storage } from '../support/values.js';

/** The same tree on every platform: each dtype, and floats that take several chunks and compress. */
export function sample() {
  const tensors = {};
  for (const [dtype, [TypedArray, parts = 1]] of Object.entries(storage)) {
    const bytes = noise(3000 * parts * TypedArray.BYTES_PER_ELEMENT);
    const data = dtype === 'bool' ? bytes.map((byte) => byte & 1) : new TypedArray(bytes.buffer);
    tensors[dtype] = tensor(data, { shape: [3, 1000], dtype });
  }
  // From integers, since Math.log may differ in its last bit between runtimes.
  const next = randomWords(2);
  const large = Float32Array.from({ length: 1_300_000 }, () => (next() - 2 ** 31) / 2 ** 36);
  tensors.large = tensor(large, { shape: [1300, 1000] });
  return { tensors, plain: { 'a:b\\c': 'naïve', A: 1, a: 2n ** 70n, nul: [null, 0.1] } };
}
