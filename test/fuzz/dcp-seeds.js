// Small checkpoints of torch.distributed.checkpoint, as files by name. The zips have no checksums, so mutations pass.

function littleEndian(width, number) {
  const bytes = Buffer.alloc(8);
  bytes.writeBigUInt64LE(BigInt(number));
  return bytes.toString('latin1', 0, width);
}

const text = (value) => `X${littleEndian(4, value.length)}${value}`;
const integer = (value) => `J${littleEndian(4, value)}`;
const tuple = (...items) => `(${items.join('')}t`;
const size = (...lengths) => tuple(...lengths.map(integer));
const dict = (pairs) => `}(${pairs.flat().join('')}u`;
const named = (fields) => dict(Object.entries(fields).map(([key, value]) => [text(key), value]));
const object = (name, fields) =>
  `ctorch.distributed.checkpoint.metadata\n${name}\n)\x81${named(fields)}b`;

const member = (name, data) =>
  `PK\x03\x04${'\0'.repeat(22)}${littleEndian(4, name.length)}${name}${data}` +
  `PK\x07\x08\0\0\0\0${littleEndian(4, data.length).repeat(2)}`;

const storage = tuple(
  text('storage'),
  'ctorch\nShortStorage\n',
  text('0'),
  text('cpu'),
  integer(4),
);
const rebuild = `\x80\x02ctorch._utils\n_rebuild_tensor_v2\n${tuple(`${storage}Q`, integer(0), size(2, 2), size(1, 2))}R.`;
export const zip = member('a/data.pkl', rebuild) + member('a/data/0', 'aabbccdd');

const starts = [size(0, 0), size(0, 2)];
const metadata = `\x80\x02${object('Metadata', {
  state_dict_metadata: named({
    'a.0': object('TensorStorageMetadata', {
      properties: object('TensorProperties', { dtype: 'ctorch\nint16\n' }),
      size: size(2, 4),
      chunks: tuple(
        ...starts.map((offsets) => object('ChunkStorageMetadata', { offsets, sizes: size(2, 2) })),
      ),
    }),
  }),
  planner_data: named({ 'a.0': tuple(text('a'), integer(0)) }),
  storage_data: dict(
    starts.map((offset, i) => [
      object('MetadataIndex', { fqn: text('a.0'), offset }),
      object('_StorageInfo', {
        relative_path: text('__0_0.distcp'),
        offset: integer(i * zip.length),
        length: integer(zip.length),
      }),
    ]),
  ),
})}.`;

/**
 * Metadata of one tensor as Python writes it from protocol 4 on, with each shard at `place` in one file.
 * Its list of boxes ends with `repeats` references to the first.
 */
export function compactMetadata({ shards = 2, place = 'K\0', repeats = 0 } = {}) {
  const classes = [
    'metadata\nChunkStorageMetadata',
    'metadata\nMetadataIndex',
    'filesystem\n_StorageInfo',
  ];
  const keys = ['offsets', 'sizes', 'fqn', 'offset', 'relative_path', 'length'];
  const known = [
    ...classes.map((name) => `ctorch.distributed.checkpoint.${name}\n`),
    'ctorch\nSize\n',
    ...keys.map(text),
  ];
  const get = (number) => `h${littleEndian(1, number)}`;
  const frame = `\x95${littleEndian(8, 0)}`;
  const short = (value) => `\x8c${littleEndian(1, value.length)}${value}\x94`;
  const pair = (a, b) => `${get(3)}${integer(a)}${integer(b)}\x86\x94\x85\x94R\x94`;
  const record = (type, fields) => {
    const items = Object.entries(fields).map(([key, value]) => get(4 + keys.indexOf(key)) + value);
    return `${get(type)})\x81\x94}\x94(${items.join('')}ub`;
  };
  const each = (make) => Array.from({ length: shards }, (_, i) => make(pair(2 * i, 0), i));
  const boxes = each((offsets, i) =>
    record(0, { offsets, sizes: (i % 7 ? '' : frame) + pair(2, 2) }),
  );
  const places = each((offset) => [
    record(1, { fqn: short('a'), offset }),
    record(2, { relative_path: short('__0_0.distcp'), offset: place, length: integer(zip.length) }),
  ]);
  const tensor = object('TensorStorageMetadata', {
    properties: object('TensorProperties', { dtype: 'ctorch\nint16\n' }),
    size: size(2 * shards, 2),
    chunks: tuple(boxes.join(''), get(known.length).repeat(repeats)),
  });
  const whole = object('Metadata', {
    state_dict_metadata: named({ a: tensor }),
    storage_data: dict(places),
  });
  return `\x80\x04${whole.replace('}', () => `${known.map((one) => `${one}\x940`).join('')}}`)}.`;
}

function shard(start) {
  const header = JSON.stringify({
    __metadata__: { DCP_SHARDING_INFO: JSON.stringify({ w: { saved_offsets: [start] } }) },
    w: { dtype: 'I16', shape: [2], data_offsets: [0, 4] },
  });
  return `${littleEndian(8, header.length)}${header}aabb`;
}

export const dcpSeeds = [
  { '.metadata': metadata, '__0_0.distcp': zip + zip },
  { '.metadata': compactMetadata(), '__0_0.distcp': zip },
  { '__0.metadata': metadata, '__1.metadata': metadata, '__0_0.distcp': zip + zip },
  {
    'shard-00001-model-00001-of-00001.safetensors': shard(0),
    'shard-00002-model-00001-of-00001.safetensors': shard(2),
  },
];
