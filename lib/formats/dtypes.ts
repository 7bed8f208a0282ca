import { type DType, dtypeNames, isDType } from '../base/dtype.js';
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

/** safetensors has no complex128. */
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
  ['float8_e4m3fn', 'F8_E4M3'],
  ['float8_e5m2', 'F8_E5M2'],
]);

export function unknownDtype(name: string, code: unknown): CheckpointError {
  return new CheckpointError(
    'UNSUPPORTED',
    `${describe(name)} has the dtype ${describe(code)}; cast it in Python to one of ${dtypeNames.join(', ')}`,
  );
}
