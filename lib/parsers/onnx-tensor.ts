// The messages of ONNX that hold a tensor.

import { limits } from '../base/options.js';
import type { Files, Span } from '../format/files.js';
import { malformed } from '../format/json.js';
import { type Field, type MessageReader, RepeatedField } from './protobuf.js';

// The fields of TensorProto.
const [DIMS, DATA_TYPE, SEGMENT, STRING_DATA, NAME] = [1, 2, 3, 6, 8];
const [DOC_STRING, EXTERNAL_DATA, DATA_LOCATION, METADATA_PROPS] = [12, 13, 14, 16];
export const RAW_DATA = 9;
/** `float_data` and `double_data`, whose bytes are the elements as they are. */
export const FLOAT_DATA = [4, 10];
/** `int32_data`, `int64_data` and `uint64_data`. The first also holds the bits of small floats. */
export const VARINT_DATA = [5, 7, 11];

const SPARSE = { values: 1, indices: 2, dims: 3 };

/** Costs in a budget's objects. A tensor's includes its records in the catalog and the tree. */
const COST = { tensor: 14, dims: 1, entry: 4, string: 6 };

/** A `TensorProto`, with its data still in the file. */
export interface TensorMessage {
  name: string;
  type: number;
  readonly dims: number[];
  /** Each field that has elements, by its number. */
  readonly data: Map<number, Span>;
  readonly strings: Buffer[];
  external?: Map<string, string>;
  isExternal?: boolean;
  /** Why it cannot be read, if it cannot. */
  problem?: string;
}

export interface SparseMessage {
  readonly values: TensorMessage;
  readonly indices: TensorMessage;
  readonly dims: number[];
}

/** A `StringStringEntryProto`. */
export async function readEntry(reader: MessageReader, { span }: Field): Promise<[string, string]> {
  const entry: [string, string] = ['', ''];
  reader.budget.spend(COST.entry);
  await reader.forEachField(
    span,
    (field) =>
      field.number <= 2 && reader.withText(field, (text) => (entry[field.number - 1] = text)),
  );
  reader.budget.spendKey(entry[0]);
  return entry;
}

function newTensor({ budget }: MessageReader): TensorMessage {
  budget.spend(COST.tensor);
  return { name: '', type: 0, dims: [], data: new Map(), strings: [] };
}

async function addString(
  reader: MessageReader,
  { strings }: TensorMessage,
  { span }: Field,
): Promise<void> {
  reader.budget.spend(COST.string);
  strings.push(await reader.bytes(span));
}

/** Keeps one more than the highest rank, so that a higher one is refused. */
async function addDims(reader: MessageReader, dims: number[], field: Field): Promise<void> {
  reader.budget.spend(COST.dims);
  if (dims.length <= limits.rank) dims.push(...(await reader.varints(field, limits.rank + 1)));
}

export async function readTensor(
  files: Files,
  reader: MessageReader,
  span: Span,
): Promise<TensorMessage> {
  const tensor = newTensor(reader);
  const repeated: RepeatedField[] = [];
  await reader.forEachField(span, (field) => {
    const { number, value } = field;
    if (FLOAT_DATA.includes(number) || VARINT_DATA.includes(number)) {
      repeated[number] ??= new RepeatedField(reader);
      return repeated[number].add(field.span);
    }
    if (number === NAME) return reader.withText(field, (text) => (tensor.name = text));
    if (number === DIMS) return addDims(reader, tensor.dims, field);
    if (number === STRING_DATA) return addString(reader, tensor, field);
    if (number === EXTERNAL_DATA)
      return readEntry(reader, field).then((entry) => {
        tensor.external = (tensor.external ?? new Map()).set(...entry);
      });
    if (number === DATA_TYPE) tensor.type = value;
    else if (number === DATA_LOCATION) tensor.isExternal = value === 1;
    else if (number === SEGMENT)
      tensor.problem = 'it is stored in segments, which ONNX itself does not read';
    else if (field.wire !== 'delimited' || field.span.length === 0) return undefined;
    else if (number === RAW_DATA) {
      if (tensor.data.has(number)) tensor.problem = 'it has raw data twice';
      tensor.data.set(number, field.span);
    } else if (number !== DOC_STRING && number !== METADATA_PROPS)
      tensor.problem = `it has the field ${number}, which is not known`;
    return undefined;
  });
  repeated.forEach((parts, number) => {
    if (parts.length > 0) tensor.data.set(number, parts.toSpan(files));
  });
  if (tensor.data.size + Math.sign(tensor.strings.length) > 1)
    tensor.problem ??= 'it has data in several fields, of which ONNX allows one';
  return tensor;
}

export async function readSparse(
  files: Files,
  reader: MessageReader,
  span: Span,
): Promise<SparseMessage> {
  const parts = new Map<number, TensorMessage>();
  const dims: number[] = [];
  const bad = () =>
    malformed(
      span.file.name,
      `the sparse tensor at byte ${span.offset} is not values, indices and a shape`,
    );
  await reader.forEachField(span, async (field) => {
    if (field.number === SPARSE.dims) return addDims(reader, dims, field);
    if (field.number > SPARSE.dims || parts.has(field.number)) throw bad();
    parts.set(field.number, await readTensor(files, reader, field.span));
  });
  const [values, indices] = [parts.get(SPARSE.values), parts.get(SPARSE.indices)];
  if (!values || !indices || dims.length > limits.rank) throw bad();
  return { values, indices, dims };
}

/** The data type that a `Constant` gives each field of `AttributeProto`, and where a tensor has such data. */
const [FLOATS, INTS, STRINGS] = [
  { type: 1, dataField: FLOAT_DATA[0] },
  { type: 7, dataField: VARINT_DATA[1] },
  { type: 8, dataField: STRING_DATA },
];
const SCALAR_ATTRIBUTES: Readonly<Record<number, typeof FLOATS>> = {
  2: FLOATS,
  3: INTS,
  4: STRINGS,
};
const LIST_ATTRIBUTES: Readonly<Record<number, typeof FLOATS>> = { 7: FLOATS, 8: INTS, 9: STRINGS };

/** The numbers or strings in one field of an attribute, as a tensor of rank 0 or 1. */
export async function readAttributeData(
  files: Files,
  reader: MessageReader,
  span: Span,
  number: number,
): Promise<TensorMessage> {
  const kind = LIST_ATTRIBUTES[number] ?? SCALAR_ATTRIBUTES[number];
  const tensor = Object.assign(newTensor(reader), { type: kind.type });
  const parts = new RepeatedField(reader, kind === INTS);
  await reader.forEachField(
    span,
    (field) =>
      field.number === number &&
      (kind === STRINGS ? addString(reader, tensor, field) : parts.add(field.span)),
  );
  let count = tensor.strings.length;
  if (kind !== STRINGS) count = kind === INTS ? parts.varintCount : Math.floor(parts.length / 4);
  if (number in LIST_ATTRIBUTES) tensor.dims.push(count);
  // A writer may leave out a scalar that has the default value.
  else if (count === 0 && kind === STRINGS) tensor.strings.push(Buffer.alloc(0));
  else if (count === 0) parts.append(Buffer.alloc(kind === INTS ? 1 : 4));
  if (parts.length > 0) tensor.data.set(kind.dataField, parts.toSpan(files));
  return tensor;
}
