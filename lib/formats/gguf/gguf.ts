import { blockOf, type DType } from '../../base/dtype.js';
import { CheckpointError } from '../../base/error.js';
import { byteSize, shapeProblem } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import { checkSize } from '../array-type.js';
import type { Catalog } from '../catalog.js';
import type { Files, FoundFile } from '../files.js';
import { malformed } from '../json.js';
import { findShards, MAX_SHARDS, readEach, sniffShard } from '../shards.js';
import type { Parsed, StoredArray } from '../stored-tree.js';
import { type Header, readHeader } from './header.js';

/** By their number in ggml. Those left out were withdrawn, or exist only while ggml computes. */
const DTYPES: Readonly<Record<number, DType>> = {
  0: 'float32',
  1: 'float16',
  2: 'q4_0',
  3: 'q4_1',
  6: 'q5_0',
  7: 'q5_1',
  8: 'q8_0',
  10: 'q2_k',
  11: 'q3_k',
  12: 'q4_k',
  13: 'q5_k',
  14: 'q6_k',
  15: 'q8_k',
  16: 'iq2_xxs',
  17: 'iq2_xs',
  18: 'iq3_xxs',
  19: 'iq1_s',
  20: 'iq4_nl',
  21: 'iq3_s',
  22: 'iq2_s',
  23: 'iq4_xs',
  24: 'int8',
  25: 'int16',
  26: 'int32',
  27: 'int64',
  28: 'float64',
  29: 'iq1_m',
  30: 'bfloat16',
  34: 'tq1_0',
  35: 'tq2_0',
  39: 'mxfp4',
  40: 'nvfp4',
};

function addTensors(
  file: FoundFile,
  header: Header,
  catalog: Catalog,
  tree: Map<string, StoredArray>,
): void {
  const { isBigEndian } = header;
  const ranges: [start: number, end: number][] = [];
  for (const { name, shape, type, offset } of header.tensors) {
    if (tree.has(name)) throw malformed(file.name, `it holds ${describe(name)} twice`);
    const dtype = DTYPES[type];
    if (dtype === undefined) {
      const reason = `it has ggml's type ${type}, which is not known`;
      tree.set(name, catalog.addUnreadable(reason, `ggml type ${type}`, shape));
    } else if (isBigEndian && blockOf(dtype)) {
      const reason = 'its blocks are big-endian; convert the file with gguf-convert-endian';
      tree.set(name, catalog.addUnreadable(reason, dtype, shape));
    } else {
      const layout = isBigEndian ? { shape, dtype, isBigEndian } : { shape, dtype };
      const problem = shapeProblem(layout);
      if (problem) throw malformed(file.name, `in ${describe(name)}, ${problem}`);
      checkSize(layout);
      const length = byteSize(layout);
      // A file that ends with an empty tensor need not have the padding before it.
      const span = { file, offset: length > 0 ? header.end + offset : 0, length };
      tree.set(name, catalog.addWhole(layout, span));
      if (length > 0) ranges.push([offset, offset + length]);
    }
  }
  ranges.sort((a, b) => a[0] - b[0]);
  const overlap = ranges.find(([start], i) => i > 0 && start < ranges[i - 1][1]);
  if (overlap) throw malformed(file.name, `its tensors overlap at byte ${header.end + overlap[0]}`);
  catalog.countFile(file);
}

/** All the files of a split model. Nothing but their names ties them together. */
function namesOfParts({ name }: FoundFile, count: number): string[] {
  const [, stem, total, extension] = /^(.*)-\d{5}-of-(\d{5})(\.[^.]*)$/s.exec(name) ?? [];
  if (Number(total) !== count) {
    throw new CheckpointError(
      'NOT_FOUND',
      `${name} is one of the ${count} files of a split model, whose names must end as in -00001-of-${String(count).padStart(5, '0')}.gguf for the others to be found`,
    );
  }
  return Array.from(
    { length: count },
    (_, i) => `${stem}-${String(i + 1).padStart(5, '0')}-of-${total}${extension}`,
  );
}

/** A file of llama.cpp's. Any file of a split model stands for all of it. */
export async function readGguf(files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed> {
  const given = await readHeader(files, file);
  const count = given.metadata.get('split.count');
  let [parts, headers] = [[file], [given]];
  if (typeof count === 'number' && count > 1) {
    if (count > MAX_SHARDS)
      throw new CheckpointError('LIMIT', `It has more than ${MAX_SHARDS} files`);
    parts = await findShards(files, file, namesOfParts(file, count));
    headers = await readEach(parts, async (part) => {
      if (part.name === file.name) return given;
      await sniffShard(files, file, part, ['gguf']);
      return readHeader(files, part);
    });
    const total = headers.reduce((sum, { tensors }) => sum + tensors.length, 0);
    for (const [i, { metadata }] of headers.entries()) {
      const fits = metadata.get('split.no') === i && metadata.get('split.count') === count;
      if (!fits || (metadata.get('split.tensors.count') ?? total) !== total)
        throw malformed(
          parts[i].name,
          `it is not file ${i + 1} of the same split model as the others`,
        );
    }
  }
  const tree = new Map<string, StoredArray>();
  for (const [i, header] of headers.entries()) addTensors(parts[i], header, catalog, tree);
  return { format: 'gguf', tree, metadata: Object.fromEntries(headers[0].metadata) };
}
