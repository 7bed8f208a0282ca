import { type Command, InvalidArgumentError, Option } from 'commander';
import type { DType } from '../base/dtype.js';
import { formatBytes, printable } from '../base/text.js';
import { type ConvertOptions, convert } from '../convert/convert.js';
import { configure } from '../engine/configure.js';
import {
  budgetOption,
  type HeaderFlags,
  headerOption,
  parseSize,
  selectOption,
  subcommand,
  withHeaders,
} from './arguments.js';
import { parseDType } from './dtypes.js';
import { untilInterrupted } from './program.js';
import { plural, printJson, withProgress } from './terminal.js';

interface ConvertFlags
  extends HeaderFlags,
    Pick<ConvertOptions, 'format' | 'overwrite' | 'compression' | 'keepMetadata' | 'saturate'> {
  readonly select?: string[];
  readonly rename?: Map<string, string>;
  readonly cast?: Map<string, DType>;
  readonly shardSize?: number;
  readonly budget?: number;
  readonly json?: true;
}

function collectRename(text: string, earlier = new Map<string, string>()): ConvertFlags['rename'] {
  // A quoted key may have an equals sign in it.
  const [, from, to] = /^((?:"(?:[^"\\]|\\.)*"|[^="])*)=(.*)$/s.exec(text) ?? [];
  if (from === undefined)
    throw new InvalidArgumentError('Give old=new, such as "**.kernel=**.weight".');
  if (earlier.has(from)) throw new InvalidArgumentError('That path is renamed already.');
  return earlier.set(from, to);
}

function collectCast(text: string, earlier = new Map<string, DType>()): ConvertFlags['cast'] {
  const at = text.lastIndexOf('=');
  const dtype = parseDType(text.slice(at + 1));
  const path = text.slice(0, Math.max(at, 0));
  if (earlier.has(path)) throw new InvalidArgumentError('That path is cast already.');
  return earlier.set(path, dtype);
}

function parseCompression(text: string): ConvertOptions['compression'] {
  if (text === 'auto' || text === 'none') return text;
  if (/^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= 22) return Number(text);
  throw new InvalidArgumentError('Give auto, none, or a zstd level from 1 to 22.');
}

export function convertCommand(): Command {
  return subcommand(
    'convert',
    'write a checkpoint anew, in this format or as safetensors, within the memory budget',
    [
      'model.safetensors runs/imported',
      'runs/a/100 model.safetensors --select params --rename params= --cast bfloat16',
      'hf://owner/name local-model --format safetensors --cast bfloat16',
    ],
  )
    .argument('<source>', 'a checkpoint, a step of a run, a file of another format, or a URL')
    .argument('<destination>', 'a directory; or a file that ends in .safetensors')
    .addOption(
      new Option('--format <format>', "by default, as the destination's name says").choices([
        'tensorkeep',
        'safetensors',
      ]),
    )
    .addOption(selectOption())
    .option('--keep-metadata', "take the source's metadata along, even with --select")
    .option('--no-keep-metadata', "leave the source's metadata out")
    .option('--rename <old=new>', 'move a subtree; * and ** carry over (repeatable)', collectRename)
    .option(
      '--cast <[path=]dtype>',
      'such as bfloat16 or bf16, for all floats (repeatable; the first that applies counts)',
      collectCast,
    )
    .option('--saturate', "cast a number that is out of range to the range's end, and do not fail")
    .option(
      '--shard-size <bytes>',
      'write a directory of safetensors files of at most this size',
      parseSize,
    )
    .option('--compression <level>', 'auto, none, or a zstd level', parseCompression)
    .option('--overwrite', 'replace the destination')
    .addOption(headerOption())
    .addOption(budgetOption())
    .action(run);
}

async function run(source: string, destination: string, flags: ConvertFlags): Promise<void> {
  const { format, overwrite, compression, shardSize: maxShardBytes, select, rename } = flags;
  // As a path, '' would spell out a lone tensor, and cast it whatever its family.
  const cast = (flags.cast?.size === 1 && flags.cast.get('')) || flags.cast;
  configure({ memoryBudget: flags.budget });
  const report = await untilInterrupted((signal) =>
    withProgress('Converting', (onProgress) =>
      convert(withHeaders(source, flags), destination, {
        format,
        select,
        keepMetadata: flags.keepMetadata,
        rename,
        cast,
        saturate: flags.saturate,
        overwrite,
        compression,
        maxShardBytes,
        signal,
        onProgress,
      }),
    ),
  );
  if (flags.json) {
    printJson(report);
    return;
  }
  console.log(
    `Wrote ${printable(report.path)} (${report.format}): ${plural(report.tensorCount, 'tensor')}, ${formatBytes(report.bytes)}; ${formatBytes(report.storedBytes)} stored.`,
  );
  const { copied = [], left = [] } = report.files ?? {};
  if (copied.length > 0) console.log(`Copied: ${printable(copied.join(', '))}`);
  if (left.length > 0) console.log(`Left behind: ${printable(left.join(', '))}`);
}
