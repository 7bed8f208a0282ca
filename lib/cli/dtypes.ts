// Reads the spellings of dtypes that are usual in PyTorch, NumPy, safetensors and llama.cpp.
import { InvalidArgumentError } from 'commander';
import { type DType, dtypeNames, isDType } from '../base/dtype.js';
import { safetensorsDtypes } from '../format/array-type.js';

const SPELLINGS = new Map<string, DType>([
  ...[...safetensorsDtypes].map(([dtype, code]) => [code.toLowerCase(), dtype] as const),
  ['half', 'float16'],
  ['single', 'float32'],
  ['double', 'float64'],
  ['short', 'int16'],
  ['long', 'int64'],
]);

/** Spellings that stand for different dtypes in different libraries. */
const AMBIGUOUS = new Map([
  ['float', 'float32 or float64'],
  ['int', 'int32 or int64'],
  ['f8', 'float8_e4m3fn or float8_e5m2'],
  ['float8', 'float8_e4m3fn or float8_e5m2'],
]);

/** Reads a dtype in any case, such as `bfloat16`, `BF16`, `fp32`, `half` or `torch.int8`. */
export function parseDType(text: string): DType {
  const spelling = text
    .toLowerCase()
    .replace(/^(torch|numpy|np|jnp|tf)\./, '')
    .replace(/^fp(?=\d)/, 'f');
  const name = SPELLINGS.get(spelling) ?? spelling;
  if (isDType(name)) return name;
  const meanings = AMBIGUOUS.get(name);
  throw new InvalidArgumentError(
    meanings
      ? `Libraries differ on what ${text} is: give ${meanings}.`
      : `The dtypes are ${dtypeNames.join(', ')}; short forms such as bf16 work too.`,
  );
}
