import { CheckpointError } from '../base/error.js';
import { checkOptions, oneOf } from '../base/options.js';
import { CheckpointReader } from '../restore/reader.js';
import { type SaveOptions, saveRules } from '../save/save-options.js';
import { type Location, resolveLocation } from '../storage/location.js';
import type { Source } from '../storage/source.js';
import { aCast } from '../tree/reshape/cast.js';
import { aRenaming } from '../tree/reshape/rename.js';
import { type Reshaping, reshape } from '../tree/reshape/reshape.js';
import { aSelection, dropOmitted } from '../tree/reshape/select.js';
import { unflatten } from '../tree/unflatten.js';
import { type ExportOptions, exportRules } from './export.js';
import { readInto } from './read-into.js';
import { rewrite } from './rewrite.js';
import { type ConvertReport, writeSafetensors } from './safetensors-writer.js';

export interface ConvertOptions extends ExportOptions, Reshaping, Pick<SaveOptions, 'compression'> {
  /** By default safetensors if the destination ends in `.safetensors` or `maxShardBytes` is given. */
  readonly format?: ConvertReport['format'];
}

const rules = {
  format: oneOf('tensorkeep', 'safetensors'),
  select: aSelection,
  rename: aRenaming,
  cast: aCast,
  compression: saveRules.compression,
  ...exportRules,
};

function chooseFormat(path: string, options: ConvertOptions): ConvertReport['format'] {
  const { maxShardBytes, compression = 'none' } = options;
  const isImplied = maxShardBytes !== undefined || /\.safetensors$/i.test(path);
  const { format = isImplied ? 'safetensors' : 'tensorkeep' } = options;
  if (format === 'safetensors' && compression !== 'none')
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      'safetensors has no compression; leave that option out',
    );
  if (format === 'tensorkeep' && maxShardBytes !== undefined)
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      'Only safetensors is written in shards of a given size; leave that option out',
    );
  return format;
}

/**
 * Writes anything that `restore` reads as a checkpoint or as safetensors, durably and atomically,
 * within the memory budget. `metadata` is added to the source's own.
 *
 * @example
 * await convert('runs/a/100', 'model.safetensors', { select: 'params', cast: 'bfloat16' });
 */
export async function convert(
  source: Source,
  destination: Location,
  options: ConvertOptions = {},
): Promise<ConvertReport> {
  const path = resolveLocation(destination);
  checkOptions('convert()', options, rules);
  const format = chooseFormat(path, options);
  return CheckpointReader.use(source, 'convert', options.signal, (reader) => {
    reader.checkWhole();
    const tree = dropOmitted({ ...reader.tree, root: reshape(reader.tree.root, options) });
    const metadata = { ...(unflatten(reader.metadata) as object), ...options.metadata };
    if (format === 'tensorkeep') return rewrite(reader, tree, path, { ...options, metadata });
    return writeSafetensors(path, tree, { ...options, metadata }, (parts) =>
      readInto(reader, parts, options),
    );
  });
}
