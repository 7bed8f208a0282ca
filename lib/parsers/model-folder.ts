// Decides which entry of a directory is its model. Contents tell what a file is. Names tell what it
// was meant to be, which matters when it is not.

import { CheckpointError, withProblems } from '../base/error.js';
import { listNames } from '../base/text.js';
import {
  type Files,
  type FoundFile,
  fieldsOf,
  inBatches,
  readJson,
  startOf,
} from '../format/files.js';
import {
  type Content,
  isPointer,
  isReadable,
  SNIFFED_BYTES,
  sniffFile,
  unreadable,
} from '../format/sniff.js';
import { isIndexName, roleOf } from '../run/directory.js';
import { listedBy } from './readers.js';
import { findShards } from './shards.js';

const UNFINISHED = /\.(part|partial|incomplete|crdownload|download|aria2|tmp)$|\.part\d+of\d+$/;
const SHARD = /-\d+-of-(\d+)(?=\.|$)/;
const INDEX = /\.index(?=(\.\w+)?\.json$)|(?<=\.index(\.\w+)?)\.json$/g;
const PACKED = /(?<=\.\w+)(\.(tar|gz|bz2|xz|zst|zip))+$/;
const NEVER_WEIGHTS =
  /\.(md|txt|rst|pdf|json|jsonl|ya?ml|toml|csv|tsv|log|py|ipynb|sh|js|html|png|jpe?g|gif|svg|webp|mp[34]|wav|flac)$|^(licen[cs]e|notice|readme)|tfevents/;
const USUAL_STEM = /^(model|adapter_model|diffusion_model|weights|params)(\.|$)/;

/** An entry of a directory that may be its model. */
interface Candidate {
  readonly file: FoundFile;
  /** The kind of content. Set only for a file that could be read. */
  readonly content?: Content;
  readonly failure?: unknown;
  /** The name in lower case, without what marks a shard, an index, an archive or a download under way. */
  readonly base: string;
  /** What the names of one model in several formats have in common. */
  readonly stem: string;
  /** The files that an index or a manifest lists, if it could be parsed. */
  parts?: readonly string[];
  /** Why an index or a manifest could not be parsed. */
  syntaxError?: unknown;
}

function describeEntry(file: FoundFile, head: unknown): Candidate {
  const base = file.name
    .toLowerCase()
    .replace(UNFINISHED, '')
    .replace(/\.dvc$/, '')
    .replace(PACKED, '')
    .replace(INDEX, '')
    .replace(SHARD, '');
  const stem = base
    .replace(/\.(safetensors|bin)(?=\.\w+$)|\.\w+$/, '')
    .replace(/^(diffusion_)?(pytorch|flax|tf|rust|openvino)_/, '$1');
  return head instanceof Uint8Array
    ? { file, base, stem, content: sniffFile(head as Buffer, file) }
    : { file, base, stem, failure: head };
}

async function describeAll(files: Files, entries: readonly FoundFile[]): Promise<Candidate[]> {
  const all: Candidate[] = [];
  const readHeads = (some: readonly FoundFile[]) =>
    files.read(some.map((file) => startOf(file, SNIFFED_BYTES)));
  for (const batch of inBatches(entries.filter(({ kind }) => kind === 'file'))) {
    // One file that may not be read must not hide the others.
    const heads: unknown[] = await readHeads(batch).catch(() =>
      Promise.all(batch.map((file) => readHeads([file]).then(([head]) => head, rethrowUnlessIo))),
    );
    for (const [i, file] of batch.entries()) all.push(describeEntry(file, heads[i]));
  }
  return all.concat(
    entries.filter(({ kind }) => kind !== 'file').map((file) => describeEntry(file, undefined)),
  );
}

function rethrowUnlessIo(error: unknown): unknown {
  if (error instanceof CheckpointError && error.code === 'IO') return error;
  throw error;
}

const canBeRead = ({ content, file }: Candidate): boolean =>
  content !== undefined && isReadable(content) && !UNFINISHED.test(file.name);

export const isIndex = ({ content, file }: Candidate): boolean =>
  content === 'index' || content === 'tfjs' || isIndexName(file.name);

const isNeverRead = ({ base, content = 'unknown' }: Candidate): boolean =>
  roleOf(base) === 'otherWeights' ||
  roleOf(base) === 'otherData' ||
  ['hdf5', 'ggml', 'flatbuffer', 'tensorflow'].includes(content);

const hasWeightsName = (one: Candidate): boolean =>
  isIndex(one) ||
  isNeverRead(one) ||
  (roleOf(one.base) === 'bytes'
    ? USUAL_STEM.test(one.stem) || canBeRead(one)
    : roleOf(one.base) !== undefined);

/** A pointer, a dangling link or a file that may not be read, whose name does not rule out weights. */
const mayHideWeights = ({ file, base, content }: Candidate): boolean =>
  file.kind !== 'directory' &&
  (content === undefined || isPointer(content)) &&
  !NEVER_WEIGHTS.test(base);

const isSafetensors = ({ content, base, parts }: Candidate): boolean =>
  content === 'safetensors' ||
  (/\.safetensors(\.\w+)?$/.test(base) &&
    !(content && isReadable(content) && content !== 'index')) ||
  (parts?.[0]?.endsWith('.safetensors') ?? false);

const isArrays = ({ base }: Candidate): boolean => roleOf(base) === 'arrays';

/** Beside the same model in another form, it is an export or a copy of that. */
const isDerived = (one: Candidate): boolean =>
  isNeverRead(one) || one.content === 'archive' || one.base.startsWith('openvino_');

/** Why a candidate cannot be opened, if that shows already. */
function problemOf({ file, content, failure }: Candidate): CheckpointError | undefined {
  const refuse = (why: string) => new CheckpointError('CORRUPT', `${file.name}: ${why}`);
  if (failure instanceof CheckpointError) return failure;
  if (file.kind === 'absent')
    return refuse(
      'it is a symbolic link to a file that is not there; fetch that, or copy with links followed (cp -L)',
    );
  if (file.kind !== 'file')
    return new CheckpointError('NOT_FOUND', `${file.name}: it is no plain file; give its own path`);
  if (UNFINISHED.test(file.name))
    return refuse('it is a download or a copy that has not finished; finish it, or join its parts');
  if (file.name.endsWith('.dvc'))
    return refuse('it is a pointer of DVC, not the file itself; run "dvc pull"');
  return content === undefined || isReadable(content) ? undefined : unreadable(file, content);
}

const BACKUP = /(\.(bak|backup|old|orig)|~)$/;
/** Models that run in parallel have a numbered file for each rank, and no index. */
const RANK = /(^consolidated(?=\.)|(?<![a-z])(?:rank|part|shard))[-_.]?(\d+)(?![a-z\d])/g;
const PARALLEL_RANK = /(?<![a-z])([mtpde]p|global|local)\d*[-_.]?rank/;
const PLAIN_WORD =
  /^(|rank|part|shard|consolidated|model|weights|params|states?|dict|checkpoint|ckpt|step|epoch)$/;
const RANK_COUNT = /(?:world_size_|\d-mp|(?:(?:part|shard)[-_]?\d+|\d{3})[-_]?of[-_]?)(\d+)/;
/** DeepSpeed's files of a pipeline's layer, or of a rank of ZeRO-3, are never all of a model. */
const ALWAYS_PART = /^(layer_\d+-model_|zero_pp_rank_)/;
/** What is trained or computed beside a model. */
const SIDE_FILE = /(^|[-_])(head|projector|linear|classifier|embeddings?|stats|filters)$/;
/** What trainers and tokenizers keep beside a model, often in the same format. */
const NO_MODEL =
  /^(optim(izer)?|(lr_)?scheduler|scaler|sampler|rng_state|random_states|training_args|trainer_state|custom_checkpoint|tokenizer|vocab|v(alue)?_head|mm_projector|non_lora_trainables)([_-]?\d+|_state)?$|_optim_states$/;

type Config = Readonly<Record<string, unknown>>;

/**
 * Whether a file's name, or the config, shows it to be one of several. A LoRA has a rank of another kind,
 * so a number alone counts only in a name that says nothing else, if it is padded, or beside a model's config.
 */
function isOneRank(one: Candidate, config: Config): boolean {
  const { base, stem } = one;
  // An index and GGUF know their own parts.
  if (/lora|adapter/.test(base) || isIndex(one) || one.content === 'gguf') return false;
  const numbers = Array.from(base.matchAll(RANK), ([, word, digits]) => ({ word, digits }));
  const count =
    RANK_COUNT.exec(base)?.[1] ?? (numbers.length > 0 && fieldsOf(config.mapping).world_size);
  if (Number(count) > 1 || ALWAYS_PART.test(base)) return true;
  const isOfRanks =
    numbers.length > 1 ||
    'model_type' in config ||
    PARALLEL_RANK.test(base) ||
    stem.split(/[^a-z]+/).every((word) => PLAIN_WORD.test(word));
  // Parts are often counted from 1.
  const firstOf = (word: string): number => (word === 'part' && numbers.length === 1 ? 1 : 0);
  return numbers.some(
    ({ word, digits }) => Number(digits) > firstOf(word) && (isOfRanks || digits.startsWith('0')),
  );
}

/** Leaves out the files that an index lists, and all but the first of a split GGUF. */
async function withoutParts(files: Files, all: readonly Candidate[]): Promise<Candidate[]> {
  const listed = new Set<string>();
  const unparsed = new Set<string>();
  for (const index of all.filter(isIndex)) {
    try {
      if (canBeRead(index)) index.parts = await listedBy(files, index.file);
    } catch (error) {
      index.syntaxError = error;
    }
    for (const name of index.parts ?? []) if (name !== index.file.name) listed.add(name);
    if (!index.parts?.length) unparsed.add(index.base);
  }
  const splits = new Set<string>();
  return all.filter(({ file: { name }, base }) => {
    if (listed.has(name) || (SHARD.test(name) && unparsed.has(base))) return false;
    const split =
      base.endsWith('.gguf') && SHARD.test(name) ? name.replace(SHARD, '-of-$1') : undefined;
    return split === undefined || splits.size < splits.add(split).size;
  });
}

/** Whether `one` is beyond doubt not the model, given that `other` is there. */
function yieldsTo(one: Candidate, other: Candidate, hasConfig: boolean): boolean {
  const isUsual = USUAL_STEM.test(other.stem);
  if (one.file.name === `${other.file.name}.dvc`) return true;
  // Bare bytes, such as ONNX's external data, can begin as a pickle or MessagePack does.
  if (!hasWeightsName(one) && ['msgpack', 'pickle', 'onnx', 'zip'].includes(one.content ?? ''))
    return hasWeightsName(other) && (isUsual || other.content === 'onnx');
  if (!hasWeightsName(one) && mayHideWeights(one))
    return isUsual && canBeRead(other) && one.stem !== other.stem;
  if (one.stem.startsWith('adapter_') !== other.stem.startsWith('adapter_') && !isArrays(one))
    return false;
  // The same model in several formats is usual, and then safetensors counts, as it does for Transformers.
  const isSameModel = one.stem === other.stem || (hasConfig && isUsual && isSafetensors(other));
  if (isSameModel && isSafetensors(other) !== isSafetensors(one)) return isSafetensors(other);
  if (isSameModel && isDerived(one) !== isDerived(other)) return isDerived(one);
  if (isSameModel && /^flax_/.test(one.base) && !canBeRead(one))
    return /^pytorch_/.test(other.base);
  // PyTorch loads no plain pickle, so that name is no proof of the model.
  if (other.content === 'pickle' && other.base.startsWith('pytorch_')) return false;
  // Statistics and embeddings are kept beside a model as arrays.
  if (!isArrays(one) || isArrays(other) || USUAL_STEM.test(one.stem) || !hasWeightsName(other))
    return false;
  return isUsual || one.base.endsWith('.npy');
}

const namesOf = (some: readonly Candidate[]): string =>
  listNames(some.map(({ file }) => file.name));

/** Past this many candidates, a directory is a collection, and only the usual names can win. */
const MAX_COMPARED = 64;

/**
 * The file that a directory stands for, if there is no doubt which is the model. Throws if it has
 * rivals or cannot be opened. Gives nothing if no entry looks like weights. `findBelow` gives the
 * subdirectories that hold some.
 */
export async function findModel(
  files: Files,
  entries: readonly FoundFile[],
  findBelow: () => Promise<string[]>,
): Promise<FoundFile | undefined> {
  const configFile = entries.find(({ name }) => name === 'config.json');
  // A config that cannot be read says nothing of the weights.
  const config = fieldsOf(configFile && (await readJson(files, configFile).catch(() => {})));
  const hasAdapter = entries.some(({ name }) => name === 'adapter_config.json');
  if (configFile && typeof config.transformers_weights === 'string' && !hasAdapter)
    return (await findShards(files, configFile, [config.transformers_weights]))[0];

  const all = await describeAll(files, entries);
  const likely = (await withoutParts(files, all)).filter(
    (one) => canBeRead(one) || hasWeightsName(one) || mayHideWeights(one),
  );
  if (
    !likely.some((one) => one.file.kind !== 'directory' && (canBeRead(one) || hasWeightsName(one)))
  ) {
    const pointer = all.find(({ content }) => content === 'lfs');
    if (pointer) throw problemOf(pointer);
    return undefined;
  }

  const hasConfig = configFile !== undefined || hasAdapter;
  const isSure = likely.some((one) => !NO_MODEL.test(one.stem) && !isArrays(one));
  const below = isSure ? [] : await findBelow();
  const isBeside = (one: Candidate): boolean =>
    NO_MODEL.test(one.stem) ||
    BACKUP.test(one.base) ||
    ((hasConfig || below.length > 0) && isArrays(one) && !USUAL_STEM.test(one.stem));
  const models = likely.filter((one) => !isBeside(one));
  if (models.every(({ stem }) => hasConfig && SIDE_FILE.test(stem))) {
    const hint = below.length > 0 ? `, or try ${listNames(below)}` : '';
    throw new CheckpointError(
      'NOT_FOUND',
      `the model's own weights are missing: it has only ${namesOf(likely)}; to read one of those, give its path${hint}`,
    );
  }
  const judges =
    models.length > MAX_COMPARED
      ? models.filter(({ stem }) => USUAL_STEM.test(stem)).slice(0, MAX_COMPARED)
      : models;
  const rivals = models.filter(
    (one) => !judges.some((other) => other !== one && yieldsTo(one, other, hasConfig)),
  );

  // The other rivals may be the parts of an index that does not parse.
  const unparsed = rivals.find(({ syntaxError }) => syntaxError !== undefined);
  if (unparsed) throw unparsed.syntaxError;
  const problems = rivals.map(problemOf).filter((problem) => problem !== undefined);
  const isShard = ({ file, base }: Candidate): boolean =>
    Number(SHARD.exec(file.name)?.[1]) > 1 && !base.endsWith('.gguf');
  if (problems.length > 0 && problems.length === rivals.length) {
    const [{ code, message, cause }] = problems;
    const others = likely.filter((one) => !rivals.includes(one) && canBeRead(one));
    const rest = rivals.length > 1 ? `. Nor can these be read: ${namesOf(rivals.slice(1))}` : '';
    const hint =
      others.length > 0 ? `. To read another file instead, give its path: ${namesOf(others)}` : '';
    throw new CheckpointError(
      code,
      `${message}${rest}${hint}`,
      cause === undefined ? {} : { cause },
    );
  }
  const patterns = new Set(rivals.map(({ base }) => base.replace(/\d+/g, '')));
  if (patterns.size === 1 && rivals.some((one) => isOneRank(one, config))) {
    throw new CheckpointError(
      'NOT_FOUND',
      `the model's own weights are missing: it has only the parts of single ranks (${namesOf(rivals)}); merge them with the program that wrote them, or give the path of one to read that part`,
    );
  }
  if (rivals.length === 1 && !isShard(rivals[0])) return rivals[0].file;
  if (rivals.every(isShard)) {
    throw new CheckpointError(
      'NOT_FOUND',
      `it has shards (${namesOf(rivals)}) but not their index file; fetch that too, or give one of the shards`,
    );
  }
  const notes = problems.slice(0, 20).map(({ message }) => ({ message }));
  throw new CheckpointError(
    'NOT_FOUND',
    withProblems(`it holds several checkpoints; give one of ${namesOf(rivals)}`, notes),
  );
}
