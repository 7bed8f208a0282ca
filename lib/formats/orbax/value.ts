import { hole, type Value } from '../../tree/node.js';

/** What Python gets for a value: a scalar of a dtype, a string, or None. */
export type OrbaxValueType = 'bool' | 'int64' | 'uint64' | 'float64' | 'string' | 'None';

export function orbaxValueType(value: Value): OrbaxValueType {
  switch (typeof value) {
    case 'boolean':
      return 'bool';
    case 'number':
      return Number.isSafeInteger(value) && !Object.is(value, -0) ? 'int64' : 'float64';
    case 'bigint':
      if (BigInt.asIntN(64, value) === value) return 'int64';
      return BigInt.asUintN(64, value) === value ? 'uint64' : 'string';
    default:
      return value === null || value === undefined || value === hole ? 'None' : 'string';
  }
}

/** The text of a value whose type is `string`. Python's JSON reader refuses lone surrogates. */
export function orbaxString(value: Value): string {
  if (value instanceof Date) return value.toJSON() ?? 'Invalid Date';
  if (typeof value === 'bigint' && BigInt.asIntN(8192, value) !== value) {
    return `${value < 0 ? '-' : ''}0x${(value < 0 ? -value : value).toString(16)}`; // Decimal is slow.
  }
  return String(value).toWellFormed();
}

/** The bytes of values whose type is a dtype, each as an array of rank 0. */
export function orbaxScalars(values: readonly Value[]): ArrayBufferView[] {
  const buffer = new ArrayBuffer(8 * values.length);
  const writer = new DataView(buffer);
  return values.map((value, i) => {
    const type = orbaxValueType(value);
    if (type === 'float64') writer.setFloat64(8 * i, value as number, true);
    else writer.setBigInt64(8 * i, BigInt(value as number | bigint | boolean), true);
    return new Uint8Array(buffer, 8 * i, type === 'bool' ? 1 : 8);
  });
}
