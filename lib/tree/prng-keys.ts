import type { TensorSpec } from '../base/shape.js';

/**
 * JAX stores a typed PRNG key as its uint32 data and the name of its implementation, such as
 * `threefry2x32`. Here it is an ordinary tensor, and this remembers the name for the way back.
 */
const implementations = new WeakMap<object, string>();
let isAnyMarked = false;

export function markAsKey(leaf: object, implementation: string): void {
  implementations.set(leaf, implementation);
  isAnyMarked = true;
}

/** The implementations of the keys among some leaves, by index. */
export function keysAmong(leaves: readonly object[]): Map<number, string> {
  const keys = new Map<number, string>();
  for (let i = 0; isAnyMarked && i < leaves.length; i++) {
    const implementation = implementations.get(leaves[i]);
    if (implementation !== undefined) keys.set(i, implementation);
  }
  return keys;
}

const KEY_LENGTHS = new Map([
  ['threefry2x32', 2],
  ['rbg', 4],
  ['unsafe_rbg', 4],
]);

/** Whether JAX can make keys of that implementation from such an array. */
export function canBeKey({ dtype, shape }: TensorSpec, implementation: string): boolean {
  const length = shape.at(-1) ?? 0;
  return dtype === 'uint32' && length > 0 && length === (KEY_LENGTHS.get(implementation) ?? length);
}
