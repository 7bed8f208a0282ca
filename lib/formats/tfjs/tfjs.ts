import { type DType, itemSizeOf } from '../../base/dtype.js';
import { limits } from '../../base/limits.js';
import { elementCount, isShape, type Shape } from '../../base/shape.js';
import { describe } from '../../base/text.js';
import { tooManyNodes } from '../../tree/container.js';
import { checkSize, type Layout } from '../array-type.js';
import type { Catalog } from '../catalog.js';
import { Cursor } from '../cursor.js';
import { type Files, type FoundFile, fieldsOf } from '../files.js';
import { malformed } from '../json.js';
import { findShards } from '../shards.js';
import { nest } from '../stored-tree.js';
import { ShardGroup } from './shard-group.js';

const DTYPES: readonly unknown[] = ['float32', 'int32', 'bool', 'complex64'] satisfies DType[];

/** How a weight is stored. Nothing if that is not known, and then neither is its size. */
function layoutOf(shape: Shape, dtype: unknown, quantization: unknown): Layout | undefined {
  if (!DTYPES.includes(dtype)) return undefined;
  const spec = { shape, dtype: dtype as DType };
  if (quantization === undefined || quantization === null) return spec;
  const { dtype: stored, scale, min: offset } = fieldsOf(quantization);
  if (stored === 'float16' && dtype === 'float32')
    return { ...spec, packing: { kind: 'float16', bits: 16 } };
  const bits = stored === 'uint8' ? 8 : stored === 'uint16' ? 16 : undefined;
  const kind =
    dtype === 'float32' ? 'scaledFloat32' : dtype === 'int32' ? 'scaledInt32' : undefined;
  if (!bits || !kind || typeof scale !== 'number' || typeof offset !== 'number') return undefined;
  return { ...spec, packing: { kind, bits, scale, offset } };
}

/** Each string is its length and then its bytes. */
async function readStrings(cursor: Cursor, count: number): Promise<string[]> {
  const strings: string[] = [];
  while (strings.length < count) {
    if (!cursor.holds(4)) await cursor.load(4);
    strings.push(await cursor.text(cursor.take(4).readUInt32LE()));
  }
  return strings;
}

/** The weights of a TensorFlow.js manifest by name. Quantized ones are their values, as TensorFlow.js loads them. */
export async function readTfjs(
  files: Files,
  file: FoundFile,
  catalog: Catalog,
  manifest: readonly unknown[],
): Promise<Map<string, unknown>> {
  const groups = manifest.map((group) => {
    const { paths, weights } = fieldsOf(group);
    if (
      Array.isArray(paths) &&
      paths.every((path) => typeof path === 'string') &&
      Array.isArray(weights)
    )
      return { paths, weights };
    throw malformed(file.name, 'a group of its weights has no valid paths and weights');
  });
  const allShards = await findShards(
    files,
    file,
    groups.flatMap(({ paths }) => paths),
  );
  const tree = new Map<string, unknown>();
  let [nextShard, stringCount] = [0, 0];
  for (const { paths, weights } of groups) {
    const shards = allShards.slice(nextShard, nextShard + paths.length);
    nextShard += paths.length;
    const group = new ShardGroup(files, catalog, shards);
    const cursor = new Cursor(group, {
      ...file,
      name: shards.at(-1)?.name ?? file.name,
      size: group.size,
    });
    /** Why the weights from here on cannot be found, once one has a size that is not known. */
    let lost: string | undefined;
    for (const weight of weights) {
      const { name, shape, dtype, quantization } = fieldsOf(weight);
      if (typeof name !== 'string' || !isShape(shape))
        throw malformed(file.name, 'a weight has no valid name and shape');
      if (tree.has(name)) throw malformed(file.name, `it holds ${describe(name)} twice`);
      checkSize({ shape, dtype: 'complex64' });
      const layout = layoutOf(shape, dtype, quantization);
      if (lost || (!layout && dtype !== 'string')) {
        const reason =
          lost ?? `its dtype ${describe(dtype)}, or the way that it is quantized, is not known`;
        tree.set(name, catalog.addUnreadable(reason, dtype, shape));
        lost ??= `it follows ${describe(name)}, whose size is not known`;
      } else if (layout) {
        const width = layout.packing ? layout.packing.bits / 8 : itemSizeOf(layout.dtype);
        const length = elementCount(shape) * width;
        if (length > cursor.remaining)
          throw await group.wrongSize(`at least ${cursor.position + length}`);
        const array = catalog.addArray(layout);
        group.place(array, cursor.skip(length), width);
        tree.set(name, array);
      } else {
        stringCount += elementCount(shape) * Math.max(shape.length, 1);
        if (stringCount > limits.nodes) throw tooManyNodes();
        tree.set(name, nest(shape, await readStrings(cursor, elementCount(shape))));
      }
    }
    if (!lost && cursor.remaining > 0) throw await group.wrongSize(String(cursor.position));
    await group.finish();
  }
  return tree;
}

/** Which weights are the optimizer's, in its order. Each group of the manifest must have its weights. */
export function optimizerNotesOf(manifest: readonly unknown[]): { optimizerWeights?: unknown[] } {
  const optimizerWeights = manifest
    .flatMap((group) => (fieldsOf(group).weights as unknown[]).map(fieldsOf))
    .filter(({ group }) => group === 'optimizer')
    .map(({ name }) => name);
  return optimizerWeights.length > 0 ? { optimizerWeights } : {};
}
