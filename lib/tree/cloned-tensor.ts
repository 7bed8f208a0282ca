import { types } from 'node:util';
import { arrayClassOf, blockOf, type DType, isDType } from '../base/dtype.js';
import { byteSize, isShape } from '../base/shape.js';
import type { Container } from './container.js';

/**
 * Whether an object is what `postMessage` and `structuredClone` make of a Tensor: its three fields in
 * their order, without its class. Taken for a container, it would lose its shape and dtype.
 */
export function isClonedTensor(container: Container | undefined): boolean {
  if (container?.kind !== 'Object' || container.keys.length !== 3) return false;
  const { keys, items } = container;
  if (keys[0] !== 'shape' || keys[1] !== 'dtype' || keys[2] !== 'data') return false;
  const [shape, dtype, data] = items as [unknown, DType, unknown];
  return (
    isShape(shape) &&
    (isDType(dtype) || blockOf(dtype) !== undefined) &&
    types.isTypedArray(data) &&
    data[Symbol.toStringTag] === arrayClassOf(dtype).name &&
    data.byteLength === byteSize({ shape, dtype })
  );
}
