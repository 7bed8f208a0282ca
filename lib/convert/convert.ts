import { CheckpointError } from '../base/error.js';
import { aFunction, checkOptions, oneOf } from '../base/options.js';
import type { CheckpointHandle } from '../restore/handle.js';
import { CheckpointReader } from '../restore/reader.js';
import { type SaveOptions, saveRules } from '../save/save-options.js';
import { type Location, resolveLocation } from '../storage/location.js';
import type { Source } from '../storage/source.js';
import { aCast } from '../tree/reshape/cast.js';
import { aRenaming } from '../tree/reshape/rename.js';
import type { Reshaping } from '../tree/reshape/reshape.js';
import { aSelection } from '../tree/reshape/select.js';
import { type ExportOptions, exportRules } from './export.js';
import type { ConvertReport } from './safetensors-writer.js';

export interface ConvertOptions extends ExportOptions, Reshaping, Pick<SaveOptions, 'compression'> {
  /** By default safetensors if the destination ends in `.safetensors` or `maxShardBytes` is given. */
  readonly format?: ConvertReport['format'];
  /**
   * Gives the tree to write, or a promise of it, in place of the source's own. Its leaves may be
   * stored tensors of any open checkpoint, and lazy ones. `select`, `rename` and `cast` come after it.
   */
  readonly transform?: (source: CheckpointHandle) => unknown;
}

const rules = {
  format: oneOf('tensorkeep', 'safetensors'),
  transform: aFunction,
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
  const unwritten = /\.(gguf|onnx|pt|pth|npy|npz|msgpack)$/i.exec(path)?.[0];
  if (unwritten && options.format === undefined) {
    const message = `No ${unwritten} files are written, so ${path} will be in the format ${format}; give the option format if that is meant`;
    process.emitWarning(new CheckpointError('UNSUPPORTED', message));
  }
  return format;
}

/**
 * Writes anything that `restore` reads as a checkpoint or as safetensors, durably and atomically,
 * within the memory budget. `metadata` is added to the source's own. A Hugging Face folder that
 * becomes a directory of safetensors keeps its config and tokenizer files.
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
  return CheckpointReader.use(source, 'convert', options.signal, async (reader) => {
    reader.checkWhole();
    return (await import('./conversion.js')).writeConverted(reader, path, format, options);
  });
}
