import { type DType, isDType } from '../base/dtype.js';
import { CheckpointError } from '../base/error.js';
import { describe } from '../base/text.js';

const STEMS = { b: 'bool', i: 'int', u: 'uint', f: 'float', c: 'complex' };

/** From NumPy's code, such as `<f4`. The dtypes that NumPy lacks go by name. */
export function parseNumpyDtype(code: unknown): { dtype: DType; isBigEndian: boolean } | undefined {
  if (isDType(code)) return { dtype: code, isBigEndian: false };
  const match = /^([<>|=]?)([biufc])(\d+)$/.exec(typeof code === 'string' ? code : '');
  if (!match) return undefined;
  const [, order, letter, size] = match;
  const name = `${STEMS[letter as keyof typeof STEMS]}${8 * Number(size)}`;
  const dtype = name === 'bool8' ? 'bool' : name;
  return isDType(dtype) ? { dtype, isBigEndian: order === '>' } : undefined;
}

/** All that safetensors has. It packs those of less than a byte. */
export const safetensorsDtypes: ReadonlyMap<DType, string> = new Map([
  ['bool', 'BOOL'],
  ['int8', 'I8'],
  ['int16', 'I16'],
  ['int32', 'I32'],
  ['int64', 'I64'],
  ['uint8', 'U8'],
  ['uint16', 'U16'],
  ['uint32', 'U32'],
  ['uint64', 'U64'],
  ['float16', 'F16'],
  ['bfloat16', 'BF16'],
  ['float32', 'F32'],
  ['float64', 'F64'],
  ['complex64', 'C64'],
  ['float4_e2m1fn', 'F4'],
  ['float6_e2m3fn', 'F6_E2M3'],
  ['float6_e3m2fn', 'F6_E3M2'],
  ['float8_e4m3fn', 'F8_E4M3'],
  ['float8_e4m3fnuz', 'F8_E4M3FNUZ'],
  ['float8_e5m2', 'F8_E5M2'],
  ['float8_e5m2fnuz', 'F8_E5M2FNUZ'],
  ['float8_e8m0fnu', 'F8_E8M0'],
]);

export function unknownDtype(name: string, code: unknown): CheckpointError {
  return new CheckpointError(
    'UNSUPPORTED',
    `${describe(name)} has the dtype ${describe(code)}, which is not known; cast it in Python to a common one`,
  );
}
