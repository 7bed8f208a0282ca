import { dtypeOfClass } from '../base/dtype.js';
import { Tensor } from '../base/tensor.js';
import { DeviceTensor } from '../device/device-tensor.js';
import type { ArrayKind } from './node.js';

/** The classes that are saved without being registered. */
export type BuiltInKind = ArrayKind | 'Object' | 'BareObject' | 'Array' | 'Map' | 'Set' | 'Date';

const globalNames = [
  ...Object.keys(dtypeOfClass),
  ...['ArrayBuffer', 'SharedArrayBuffer', 'DataView', 'Object', 'Array', 'Map', 'Set', 'Date'],
] as BuiltInKind[];

const kinds = new Map<unknown, BuiltInKind>([
  [null, 'BareObject'],
  [Tensor.prototype, 'Tensor'],
  [DeviceTensor.prototype, 'Tensor'],
  [Buffer.prototype, 'Buffer'],
]);
for (const name of globalNames) {
  const type = Reflect.get(globalThis, name);
  if (type !== undefined) kinds.set(type.prototype, name);
}

/** The kind of the objects that have this prototype. A subclass has none: it would lose its class. */
export function builtInKindOf(prototype: object | null): BuiltInKind | undefined {
  return kinds.get(prototype) ?? kindInOtherRealm(prototype);
}

/** Jest and `node:vm` have classes of their own under the same names. */
function kindInOtherRealm(prototype: object | null): BuiltInKind | undefined {
  const type = prototype?.constructor;
  if (typeof type !== 'function' || type.prototype !== prototype) return undefined;
  const name = globalNames.find((candidate) => candidate === type.name);
  return name && Function.prototype.toString.call(type).endsWith('{ [native code] }')
    ? name
    : undefined;
}
