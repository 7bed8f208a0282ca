// Decides what becomes of each file of a model's folder: it is converted, copied, or left.

import { CheckpointError, within } from '../base/error.js';
import { formatBytes } from '../base/text.js';
import type { Checkpoint } from '../checkpoint/checkpoint.js';
import type { PlannedFile } from '../engine/records.js';
import {
  decodeText,
  type Files,
  type FoundFile,
  fieldsOf,
  joinName,
  readJson,
  wholeOf,
} from '../format/files.js';
import { adviceOn, isPointer, SNIFFED_BYTES, sniff } from '../format/sniff.js';
import { relativeName } from '../parsers/shards.js';
import { isIndexName } from '../run/directory.js';
import { lastNameOf, parentOf } from '../storage/location.js';
import type { Tree } from '../tree/table.js';
import type { ConvertReport } from './safetensors.js';

const CONFIG = 'config.json';
const ADAPTER_CONFIG = 'adapter_config.json';
const MODULES = 'modules.json';

/** A folder with one of these is loaded as a folder by some library. */
const MARKS = [CONFIG, ADAPTER_CONFIG, MODULES, 'open_clip_config.json', 'params.json'];

const anyOf = (...patterns: RegExp[]): RegExp =>
  new RegExp(`^(${patterns.map(({ source }) => source).join('|')})$`, 'i');

/** A model's own files are those that loaders look for. A suffix such as `.json` is not enough. */
const OWN_FILE = anyOf(
  /(config|modules|params|config_sentence_transformers|sentence_\w+_config)\.json/,
  /(generation|adapter|open_clip|(video_)?preprocessor|processor|\w*tokenizer)_config\.json/,
  /((hf_)?quant(ize|ization)?|router|cnn|lstm|wordembedding)_config\.json/,
  /(tokenizer(\.[\d.]+)?|special_tokens_map|added_tokens|chat_template|tekken|idf)\.json/,
  /(byte_maps|emoji|normalizer|word_pronunciation|word_shape|alphabet)\.json/,
  /((entity_|target_)?vocab(-src|-tgt)?|merges|dict)\.(json|txt)/,
  /.*\.(model(\.v\d+)?|spm|tiktoken|tokenizer|bpe|codes|vocab|jinja)/,
  /(configuration|modeling|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py/,
  /(v(alue)?_head|mm_projector|non_lora_trainables)\.(safetensors|bin|pt)/,
  /(README|MODEL_CARD|USE_POLICY)\.md|(LICEN[CS]E|NOTICE)([-_]\w+)*(\.(md|txt))?/,
);

/** Transformers keeps a processor's further tokenizers and templates in directories. */
const OWN_DIRECTORY = /^(additional_chat_templates|\w*tokenizer)$/;

/** A model's code names these to load its weights, in whichever format they are there. */
const MAIN_WEIGHTS = /model([-.].*)?\.(safetensors|bin|h5|msgpack|onnx|ot)$/;

/** The copies are all in memory at once. */
const MAX_COPIED_BYTES = 2 ** 30;
const MAX_COPIED_FILES = 10_000;
/** Only this much of a config or of code is searched for the names of other files. */
const MAX_SEARCHED_BYTES = 2 ** 22;

async function entriesOf(files: Files, directory: string): Promise<FoundFile[]> {
  return files.find((await files.list(directory)).map((name) => joinName(directory, name)));
}

/** The names that a file of a model gives for others in its directory. */
function namesIn(name: string, bytes: Buffer): string[] {
  const all = (pattern: RegExp): string[] =>
    Array.from(
      decodeText(bytes.subarray(0, MAX_SEARCHED_BYTES)).matchAll(pattern),
      (match) => match[1],
    );
  if (name.endsWith('.py')) {
    const imports = all(/^[ \t]*from[ \t]+\.(\w+)/gm).concat(
      all(/^[ \t]*from[ \t]+\.[ \t]+import[ \t]+(\([^()]*|.*)/gm).flatMap((list) =>
        list.split(/\W+/),
      ),
    );
    const data = all(/["']([\w-]+(?:\.\w+)+)(?=["'])/g).filter(
      (one) => !MAIN_WEIGHTS.test(one) && !isIndexName(one),
    );
    return [...imports.map((module) => `${module}.py`), ...data];
  }
  if (!name.endsWith('config.json') && name !== MODULES) return [];
  // A class of the model's own code is given as "module.Class".
  const code = all(/"(?:[\w./-]{1,200}--)?([\w-]{1,200})\.[A-Z]\w*"/g).map(
    (module) => `${module}.py`,
  );
  return name === 'tokenizer_config.json' ? [...code, ...all(/_file"\s*:\s*"([^"]+)"/g)] : code;
}

/** Copies holds the contents of a model's own files. A name that ends in a slash is a directory. */
class Copies {
  readonly contents = new Map<string, Buffer>();
  readonly #files: Files;
  readonly #weights: ReadonlySet<string>;
  #bytes = 0;

  constructor(files: Files, weights: readonly string[]) {
    this.#files = files;
    this.#weights = new Set(weights);
  }

  /** Takes the model's own files in a directory, and those that they name in turn. */
  async addDirectory(directory: string, isModule = false): Promise<void> {
    if (this.contents.has(`${directory}/`)) return;
    if (directory !== '') this.contents.set(`${directory}/`, Buffer.alloc(0));
    const entries = (await entriesOf(this.#files, directory)).filter(
      ({ name }) => !lastNameOf(name).startsWith('.') && !this.#weights.has(name),
    );
    const rest = new Map(
      entries.filter(({ kind }) => kind !== 'directory').map((one) => [lastNameOf(one.name), one]),
    );
    const wanted = [...rest.keys()].filter((name) => OWN_FILE.test(name));
    if (isModule) wanted.push(...weightsOfModule([...rest.keys()]));
    for (const name of wanted) {
      const file = rest.get(name);
      if (file === undefined) continue;
      rest.delete(name);
      for (const next of new Set(namesIn(name, await this.#add(file))))
        if (rest.has(next)) wanted.push(next);
    }
    for (const { name, kind } of entries) {
      if (kind !== 'directory' || (directory !== '' && !isModule)) continue;
      if (OWN_DIRECTORY.test(lastNameOf(name))) await this.addDirectory(name);
    }
    const router = entries.find(({ name }) => lastNameOf(name) === 'router_config.json');
    if (router === undefined) return;
    const { types } = fieldsOf(await readJson(this.#files, router));
    for (const [path, type] of Object.entries(fieldsOf(types)))
      await this.addModule(router, path, type);
  }

  /** Takes a module of Sentence Transformers that `owner` lists. */
  async addModule(owner: FoundFile, path: string, type: unknown): Promise<void> {
    const name = joinName(parentOf(owner.name), relativeName(owner, path));
    if ((await this.#files.find([name]))[0].kind === 'directory')
      return this.addDirectory(name, true);
    // Normalize has no files, and Git keeps no empty directory.
    if (!String(type).endsWith('.Normalize'))
      throw new CheckpointError('CORRUPT', `${owner.name} lists ${name}, which is missing`);
  }

  async #add(file: FoundFile): Promise<Buffer> {
    if (file.kind === 'absent')
      throw new CheckpointError('CORRUPT', `${file.name} is a link that leads nowhere`);
    this.#bytes += file.size;
    if (this.#bytes > MAX_COPIED_BYTES || this.contents.size >= MAX_COPIED_FILES) {
      throw new CheckpointError(
        'LIMIT',
        `with ${file.name}, the files beside its weights are more than ${MAX_COPIED_FILES}, or more than ${formatBytes(MAX_COPIED_BYTES)}; give the file of the weights to convert them alone`,
      );
    }
    const [bytes] = await this.#files.read([wholeOf(file)]);
    const content = sniff(bytes.subarray(0, SNIFFED_BYTES), file.size);
    if (isPointer(content))
      throw new CheckpointError('CORRUPT', `${file.name}: ${adviceOn(content)}`);
    this.contents.set(file.name, bytes);
    return bytes;
  }
}

/** A module's weights are copied as they are, in the format that its loader prefers. */
function weightsOfModule(names: readonly string[]): string[] {
  const safe = names.filter((name) =>
    /^(adapter_)?model(-.*)?\.safetensors(\.index\.json)?$/.test(name),
  );
  if (safe.length > 0) return safe;
  return names.filter((name) => /^(adapter|pytorch)_model(-.*)?\.bin(\.index\.json)?$/.test(name));
}

/** Loader is what the library of a folder expects of its weights. */
interface Loader {
  /** The name of their file, without `.safetensors`. */
  readonly stem: string;
  readonly takesShards: boolean;
  /** The formats whose tensors it knows by the names and layouts that they have there. */
  readonly formats: readonly string[];
}

function loaderOf(
  names: readonly string[],
  weights: readonly string[],
  config: Readonly<Record<string, unknown>>,
  modules: readonly Module[],
): Loader {
  const formats = ['safetensors', 'pytorch', 'dcp', 'pickle', 'npz'];
  const index = weights.find(isIndexName);
  const own = lastNameOf(index ?? weights[0]);
  if (own.startsWith('adapter_') || (names.includes(ADAPTER_CONFIG) && !names.includes(CONFIG)))
    return { stem: 'adapter_model', takesShards: false, formats };
  if (own.startsWith('diffusion_') || '_diffusers_version' in config)
    return { stem: 'diffusion_pytorch_model', takesShards: true, formats };
  const isTransformers = 'model_type' in config || 'transformers_weights' in config;
  const kept = /^(.+)\.safetensors(\.index\.json)?$/.exec(own)?.[1];
  const usual = own.startsWith('open_clip_') ? 'open_clip_model' : 'model';
  const stem = (!isTransformers && kept) || usual;
  // The loaders of timm, and of Sentence Transformers' own modules, read one file.
  const readsOneFile =
    stem !== 'model' ||
    'pretrained_cfg' in config ||
    modules.some(({ path, type }) => path === '' && /Embeddings?$/.test(String(type)));
  return { stem, takesShards: index !== undefined || !readsOneFile, formats: [...formats, 'flax'] };
}

/** A Module is an entry of `modules.json`. The one with the path '' is the folder itself. */
interface Module {
  readonly path: string;
  readonly type: unknown;
}

function modulesOf(json: unknown): Module[] {
  return (Array.isArray(json) ? json : [])
    .map(fieldsOf)
    .map(({ path, type }) => ({ path: String(path ?? '').replace(/^\.\/?$/, ''), type }));
}

/** The one dtype of a tree's floats of 16 bits or more, if they have only one. */
function floatDtypeOf(tree: Tree): string | undefined {
  const dtypes = new Set(tree.arrays.map((row) => tree.leafAt(row).dtype));
  const [dtype, other] = [...dtypes].filter((name) => /^b?float\d\d$/.test(name));
  return other === undefined ? dtype : undefined;
}

/** A trainer's file has the state dict as one of its entries, perhaps beside small tensors such as a step. */
function hasNestedWeights(tree: Tree): boolean {
  const bytesOf = (rows: readonly number[]): number =>
    rows.reduce((sum, row) => sum + tree.leafAt(row).bytes, 0);
  const atTop = tree.childrenOf(0).filter((row) => tree.types[row].tag === 'array');
  return atTop.length === 0 || 2 * bytesOf(atTop) < bytesOf(tree.arrays);
}

/** Transformers goes by the config for the name of the weights and for their dtype. */
function editConfig(config: Buffer, weights: string, dtype: string | undefined): Buffer {
  // As text, since parsing would change the numbers that only Python can hold.
  let text = config.toString('latin1');
  text = text.replace(/("transformers_weights"\s*:\s*")(?:[^"\\]|\\.)*"/, `$1${weights}"`);
  if (dtype) text = text.replace(/("(?:torch_)?dtype"\s*:\s*")b?float\d\d"/g, `$1${dtype}"`);
  return Buffer.from(text, 'latin1');
}

/** A Conversion is what is asked of a folder's weights. */
interface Conversion {
  readonly isSharded: boolean;
  /** Whether the caller has given the tensors their names. */
  readonly isRenamed: boolean;
  /** The tree that is written, if its dtypes may have changed. */
  readonly recast?: Tree;
}

/** A FolderPlan is the name of a new folder's weights, and the files that go beside them. */
interface FolderPlan {
  readonly stem: string;
  readonly companions: readonly PlannedFile[];
  /** The source's path. */
  readonly original: string;
}

/**
 * Plans a folder of safetensors that the source's own library loads, or throws if there can be
 * none. Gives nothing unless the source is a folder of such a library.
 */
export async function planFolder(
  { contents: { folder, format, tree }, context, connection }: Checkpoint,
  { isSharded, isRenamed, recast }: Conversion,
): Promise<FolderPlan | undefined> {
  if (folder === undefined) return undefined;
  const { files, weights } = folder;
  try {
    const names = await files.list('');
    if (!MARKS.some((name) => names.includes(name))) return undefined;
    const copies = new Copies(files, weights);
    await copies.addDirectory('');
    const [configFile, modulesFile] = await files.find([CONFIG, MODULES]);
    const jsonOf = (file: FoundFile) => file.kind === 'file' && readJson(files, file);
    const modules = modulesOf(await jsonOf(modulesFile));
    const loader = loaderOf(names, weights, fieldsOf(await jsonOf(configFile)), modules);
    const { stem } = loader;
    const isNested = format !== 'flax' && hasNestedWeights(tree);
    if (!isRenamed && (isNested || !loader.formats.includes(format))) {
      throw new CheckpointError(
        'UNSUPPORTED',
        `its weights are ${isNested ? 'nested' : `in the format ${format}`}, so its library would not know their names in a folder of safetensors; rename them${isNested ? ", as with rename: { model: '' }" : ''}, or give a destination that ends in .safetensors to convert the weights alone`,
      );
    }
    if (isSharded && !loader.takesShards) {
      throw new CheckpointError(
        'UNSUPPORTED',
        `its library loads ${stem}.safetensors, and no shards; give the format safetensors, and no size of shards`,
      );
    }
    for (const { path, type } of modules)
      if (path !== '') await copies.addModule(modulesFile, path, type);

    const { contents } = copies;
    const config = contents.get(CONFIG);
    // An adapter's dtype is not its base's, and a base with an adapter's config passes for an adapter.
    if (config && stem !== 'adapter_model') {
      const entry = `${stem}.safetensors${isSharded ? '.index.json' : ''}`;
      contents.set(CONFIG, editConfig(config, entry, recast && floatDtypeOf(recast)));
      contents.delete(ADAPTER_CONFIG);
    }
    const companions = Array.from(contents, ([name, header]) => ({ name, header, sizes: [] }));
    return { stem, companions, original: connection.path };
  } catch (error) {
    throw within(context, error);
  }
}

/**
 * The account of a source that is a model's folder. A directory of which nothing is used is one
 * entry, with a slash.
 */
export async function accountFor(
  { contents: { folder } }: Checkpoint,
  companions: readonly PlannedFile[] = [],
): Promise<ConvertReport['files']> {
  if (folder === undefined) return undefined;
  const copied = companions.map(({ name }) => name);
  const used = new Set([...folder.weights, ...copied]);
  const directories = new Set(['']);
  for (const name of used)
    for (let above = parentOf(name); above !== ''; above = parentOf(above)) directories.add(above);
  const [converted, left]: string[][] = [[], []];
  const weights = new Set(folder.weights);
  for (const directory of directories) {
    for (const { name, kind } of await entriesOf(folder.files, directory)) {
      if (weights.has(name)) converted.push(name);
      else if (!used.has(name) && !directories.has(name))
        left.push(kind === 'directory' ? `${name}/` : name);
    }
  }
  return {
    converted: converted.sort(),
    copied: copied.filter((name) => !name.endsWith('/')).sort(),
    left: left.sort(),
  };
}
