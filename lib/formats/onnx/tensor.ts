import { isUtf8 } from 'node:buffer';
import { arrayClassOf, type DType } from '../../base/dtype.js';
import { limits } from '../../base/limits.js';
import { elementCount, formatSpec, isShape } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import { checkSize, type Layout, packedLayout, packedSizeOf } from '../array-type.js';
import type { Catalog } from '../catalog.js';
import { type Files, type FoundFile, type Span, wholeOf } from '../files.js';
import { malformed } from '../json.js';
import { nest } from '../stored-tree.js';
import type { Field, MessageReader } from './protobuf.js';

/** By their number in `TensorProto.DataType`. */
const DTYPES: readonly (DType | 'string' | undefined)[] = [
  ...[undefined, 'float32', 'uint8', 'int8', 'uint16', 'int16', 'int32', 'int64', 'string', 'bool'],
  ...['float16', 'float64', 'uint32', 'uint64', 'complex64', 'complex128', 'bfloat16'],
  ...['float8_e4m3fn', 'float8_e4m3fnuz', 'float8_e5m2', 'float8_e5m2fnuz', 'uint4', 'int4'],
  ...['float4_e2m1fn', 'float8_e8m0fnu', 'uint2', 'int2'],
] as DType[];

// The fields of TensorProto.
const [DIMS, DATA_TYPE, SEGMENT, STRING_DATA, NAME, RAW_DATA] = [1, 2, 3, 6, 8, 9];
const [EXTERNAL_DATA, DATA_LOCATION] = [13, 14];
/** `float_data` and `double_data`, whose bytes are the elements as they are. */
const FLOAT_DATA = [4, 10];
/** `int32_data`, `int64_data` and `uint64_data`. The first also holds the bits of small floats. */
const VARINT_DATA = [5, 7, 11];

/** A `TensorProto`, with its data still in the file. */
export interface TensorMessage {
  name: string;
  type: number;
  readonly dims: number[];
  /** Each field that has elements, by its number. */
  readonly data: Map<number, Span>;
  readonly strings: Buffer[];
  readonly external: Map<string, string>;
  isExternal: boolean;
  isSegment: boolean;
}

/** A `StringStringEntryProto`. */
export async function readEntry(reader: MessageReader, { span }: Field): Promise<[string, string]> {
  const entry: [string, string] = ['', ''];
  await reader.forEachField(span, async (field) => {
    if (field.number <= 2) entry[field.number - 1] = await reader.text(field);
  });
  return entry;
}

export async function readTensor(
  files: Files,
  reader: MessageReader,
  { span }: Field,
): Promise<TensorMessage> {
  const tensor: TensorMessage = {
    ...{ name: '', type: 0, dims: [], data: new Map(), strings: [] },
    ...{ external: new Map(), isExternal: false, isSegment: false },
  };
  // A writer may give a repeated field in several parts, down to one for each element.
  const scattered = new Map<number, Buffer[]>();
  await reader.forEachField(span, async (field) => {
    const { number, value } = field;
    if (number === NAME) tensor.name = await reader.text(field);
    else if (number === DATA_TYPE) tensor.type = value;
    else if (number === SEGMENT) tensor.isSegment = true;
    else if (number === DATA_LOCATION) tensor.isExternal = value === 1;
    else if (number === EXTERNAL_DATA) tensor.external.set(...(await readEntry(reader, field)));
    else if (number === STRING_DATA) tensor.strings.push(await reader.bytes(field.span));
    else if (number === DIMS && tensor.dims.length <= limits.rank)
      tensor.dims.push(...(await reader.varints(field, limits.rank + 1)));
    else if (number === RAW_DATA) tensor.data.set(number, field.span);
    else if (FLOAT_DATA.includes(number) || VARINT_DATA.includes(number)) {
      const first = tensor.data.get(number);
      if (first && !scattered.has(number)) scattered.set(number, [await reader.bytes(first)]);
      if (first) scattered.get(number)?.push(await reader.bytes(field.span));
      else tensor.data.set(number, field.span);
    }
  });
  for (const [number, parts] of scattered)
    tensor.data.set(number, wholeOf(files.addContents(span.file.name, Buffer.concat(parts))));
  return tensor;
}

/** The file that a tensor's external data is in. */
export const locationOf = ({ external }: TensorMessage): string => external.get('location') ?? '';

/** What stands for a tensor in the tree. `externalFile` is at its location, if it has one. */
export function addTensor(
  file: FoundFile,
  tensor: TensorMessage,
  externalFile: FoundFile | undefined,
  catalog: Catalog,
): unknown {
  const { name, type, dims: shape, data, strings } = tensor;
  const dtype = DTYPES[type];
  const bad = (what: string) => malformed(file.name, `${describe(name)} ${what}`);
  if (!isShape(shape)) throw bad('has no valid shape');
  if (dtype === undefined)
    return catalog.addUnreadable(
      `it has ONNX's data type ${type}, which is not known`,
      `ONNX type ${type}`,
      shape,
    );
  if (tensor.isSegment)
    return catalog.addUnreadable(
      'it is stored in segments, which ONNX itself does not read',
      dtype,
      shape,
    );
  if (dtype === 'string') {
    checkSize({ shape, dtype: 'uint8' });
    if (strings.length !== elementCount(shape)) throw bad(`has ${strings.length} strings`);
    if (!strings.every(isUtf8))
      return catalog.addUnreadable('its strings are not UTF-8', dtype, shape);
    return nest(shape, strings.map(String));
  }

  const layout: Layout = packedLayout(shape, dtype);
  checkSize(layout);
  const size = Math.ceil(packedSizeOf(layout));
  if (size === 0) return catalog.addArray(layout);
  let span = data.get(RAW_DATA);
  if (externalFile) {
    const [offset, length] = [
      tensor.external.get('offset') ?? '0',
      tensor.external.get('length') ?? String(size),
    ].map((text) => (/^\d{1,15}$/.test(text) ? Number(text) : Number.NaN));
    if (Number.isNaN(offset + length)) throw bad('has no valid offset and length');
    span = { file: externalFile, offset, length: length || size };
  }
  const isFloat = /^(float32|float64|complex)/.test(dtype);
  const width = arrayClassOf(dtype).BYTES_PER_ELEMENT;
  if (isFloat) span ??= data.get(FLOAT_DATA[width / 4 - 1]);
  if (span) {
    if (span.length !== size) throw bad(`is ${formatSpec(layout)}, but has ${span.length} bytes`);
    return catalog.addWhole(layout, span);
  }
  const varints = isFloat ? undefined : VARINT_DATA.map((number) => data.get(number)).find(Boolean);
  // Each number takes at least a byte.
  if (!varints || varints.length < size / width)
    throw bad(`is ${formatSpec(layout)}, but lacks the data for that`);
  return catalog.addWhole({ ...layout, compression: 'varint' }, varints);
}
