// Plain JavaScript, so that child processes and scripts can import it too.

/** Each dtype's typed array, and how many of its entries make an element. */
export const storage = {
  bool: [Uint8Array],
  int8: [Int8Array],
  int16: [Int16Array],
  int32: [Int32Array],
  int64: [BigInt64Array],
  uint8: [Uint8Array],
  uint16: [Uint16Array],
  uint32: [Uint32Array],
  uint64: [BigUint64Array],
  float16: [Uint16Array],
  bfloat16: [Uint16Array],
  float32: [Float32Array],
  float64: [Float64Array],
  complex64: [Float32Array, 2],
  complex128: [Float64Array, 2],
  float8_e4m3fn: [Uint8Array],
  float8_e5m2: [Uint8Array],
};

/** A seeded source of 32-bit integers: a counter through MurmurHash3's finaliser. */
export function randomWords(seed) {
  let counter = Math.imul(seed, 0x2545f491);
  return () => {
    counter = (counter + 0x9e3779b9) | 0;
    let word = Math.imul(counter ^ (counter >>> 16), 0x85ebca6b);
    word = Math.imul(word ^ (word >>> 13), 0xc2b2ae35);
    return (word ^ (word >>> 16)) >>> 0;
  };
}

export function noise(size, seed = 1) {
  const next = randomWords(seed);
  const words = new Uint32Array(Math.ceil(size / 4));
  for (let i = 0; i < words.length; i++) words[i] = next();
  return new Uint8Array(size % 4 === 0 ? words.buffer : words.buffer.slice(0, size));
}

/** Normal values with a deviation of 0.02. */
export function weights(count, seed = 1) {
  const next = randomWords(seed);
  const values = new Float32Array(count);
  for (let i = 0; i < count; i++) {
    values[i] =
      0.02 *
      Math.sqrt(-2 * Math.log((next() + 1) / 2 ** 32)) *
      Math.cos((2 * Math.PI * next()) / 2 ** 32);
  }
  return values;
}
