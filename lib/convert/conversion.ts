import { CheckpointError, callerError } from '../base/error.js';
import { handleOf, StoredTensor } from '../restore/handle.js';
import type { CheckpointReader } from '../restore/reader.js';
import { type FlatTree, flatten } from '../tree/flatten.js';
import { Loans } from '../tree/loans.js';
import { mapTree } from '../tree/paths.js';
import { reshape } from '../tree/reshape/reshape.js';
import { dropOmitted } from '../tree/reshape/select.js';
import { unflatten } from '../tree/unflatten.js';
import type { ConvertOptions } from './convert.js';
import { fillFromReader, fillFromTree } from './fill.js';
import { readCompanions } from './model-folder.js';
import { rewrite } from './rewrite.js';
import { type ConvertReport, writeSafetensors } from './safetensors-writer.js';

async function transformed(
  reader: CheckpointReader,
  transform: NonNullable<ConvertOptions['transform']>,
  loans: Loans,
): Promise<FlatTree> {
  let tree: unknown;
  try {
    tree = await transform(handleOf(reader));
  } catch (error) {
    throw callerError(`${reader.context}: the function in transform failed`, error);
  }
  if (typeof tree !== 'object' || tree === null) {
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${reader.context}: the function in transform must return a tree, such as source.map() gives`,
    );
  }
  const flat = flatten(tree, `${reader.context}: the tree from transform`, true, loans);
  const root = mapTree(flat.root, (node) => {
    const leaf = node.type === 'array' && flat.objects[node.index];
    const keyImplementation = leaf instanceof StoredTensor && leaf.origin.node.keyImplementation;
    return keyImplementation ? { ...node, keyImplementation } : node;
  });
  return { ...flat, root };
}

/** The work of `convert`, once its options are checked and its source is open. */
export async function writeConverted(
  reader: CheckpointReader,
  path: string,
  format: ConvertReport['format'],
  options: ConvertOptions,
): Promise<ConvertReport> {
  const { transform, select, cast, maxShardBytes } = options;
  const loans = new Loans(false, { takesLazy: true });
  try {
    if (!transform && select === undefined) await reader.source.connection.expectWholeRead?.();
    const flat = transform && (await transformed(reader, transform, loans));
    const { root, values } = flat ?? reader.tree;
    const tree = dropOmitted({ root: reshape(root, options), values });
    const fill = flat ? fillFromTree(flat) : fillFromReader(reader);
    const metadata = { ...(unflatten(reader.metadata) as object), ...options.metadata };
    if (format === 'tensorkeep') {
      const readers = await reader.source.readers();
      return await rewrite(path, tree, { ...options, metadata, readers }, fill);
    }

    const mayBeFolder = maxShardBytes !== undefined || !/\.safetensors$/i.test(path);
    const recast = cast === undefined && !transform ? undefined : tree;
    const companions = mayBeFolder ? await readCompanions(reader, recast) : undefined;
    // `transformers` wants to be told whose layout the tensors have.
    const layout = companions && { format: reader.format === 'flax' ? 'flax' : 'pt' };
    const readers = await reader.source.readers(); // The companions count too.
    const all = { ...options, metadata: { ...layout, ...metadata }, companions, readers };
    return await writeSafetensors(path, tree, all, fill);
  } finally {
    loans.end();
  }
}
