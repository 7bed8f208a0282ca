// A Hugging Face model's folder: weights, a config.json, and the files of its tokenizer.
import { CheckpointError } from '../base/error.js';
import { formatBytes } from '../base/text.js';
import type { PlannedFile } from '../engine/output-binding.js';
import { wholeOf } from '../formats/files.js';
import { adviceOn, isPointer, SNIFFED_BYTES, sniff } from '../formats/sniff.js';
import type { CheckpointReader } from '../restore/reader.js';
import { nodesOf, type Tree } from '../tree/node.js';

const CONFIG = 'config.json';

/** Configs, vocabularies, chat templates, the model's own code, its card and its licence. */
const COMPANION =
  /^(?!\.)(?!.*\.index(\.\w+)?\.json$)(.*\.(json|txt|model(\.v\d+)?|spm|tiktoken|tokenizer|bpe|codes|vocab|jinja|py|md)|LICEN[CS]E.*|NOTICE.*)$/i;

/** They are all in memory at once. */
const MAX_BYTES = 2 ** 30;

/** `transformers` loads a model in the dtype that its config names, whatever the weights have. */
function withDtypeOf({ root }: Tree, config: Buffer): Buffer {
  const dtypes = new Set(nodesOf(root).arrays.map(({ dtype }) => dtype));
  const [dtype, other] = [...dtypes].filter((name) => /^b?float\d\d$/.test(name));
  if (dtype === undefined || other !== undefined) return config;
  // As text, since parsing would change the numbers that only Python can hold.
  const field = /("(?:torch_)?dtype"\s*:\s*")b?float\d\d"/g;
  return Buffer.from(config.toString('latin1').replace(field, `$1${dtype}"`), 'latin1');
}

/**
 * The files that go with the weights, if the reader's source is a model's folder. `cast` is the tree
 * that is written, if its dtypes may have changed.
 */
export async function readCompanions(
  { source, context }: CheckpointReader,
  cast: Tree | undefined,
): Promise<PlannedFile[] | undefined> {
  const files = source.contents.folder;
  if (files === undefined || (await files.find([CONFIG]))[0].kind !== 'file') return undefined;
  const names = (await files.list('')).filter((name) => COMPANION.test(name));
  const found = (await files.find(names)).filter(({ kind }) => kind !== 'directory');
  const absent = found.find(({ kind }) => kind === 'absent');
  if (absent)
    throw new CheckpointError('CORRUPT', `${context}: ${absent.name} is a link that leads nowhere`);
  const bytes = found.reduce((sum, { size }) => sum + size, 0);
  if (bytes > MAX_BYTES) {
    throw new CheckpointError(
      'LIMIT',
      `${context}: the files beside its weights have ${formatBytes(bytes)}, and the limit is ${formatBytes(MAX_BYTES)}; give the file of the weights to convert them alone`,
    );
  }
  const contents = await files.read(found.map(wholeOf));
  for (const [i, { name, size }] of found.entries()) {
    const content = sniff(contents[i].subarray(0, SNIFFED_BYTES), size);
    if (isPointer(content))
      throw new CheckpointError('CORRUPT', `${context}: ${name}: ${adviceOn(content)}`);
  }
  return found.map(({ name }, i) => ({
    name,
    header: name === CONFIG && cast ? withDtypeOf(cast, contents[i]) : contents[i],
    sizes: [],
  }));
}
