// Writes a PyTorch state dict as the variables of the same model in Flax, in a checkpoint that Orbax reads.
import { convert, transpose } from 'tensorkeep';

const [source, destination] = process.argv.slice(2);
if (!destination) {
  console.error('Usage: node torch-to-flax.js <model.pt, safetensors or URL> <destination>');
  process.exit(2);
}

/** Flax's collection and name for a tensor of a module, and the tensor as Flax lays it out. */
function toFlax(module, name, stored) {
  const rank = stored.shape.length;
  if (name === 'num_batches_tracked') return undefined;
  if (name.startsWith('running_')) return ['batch_stats', name.slice('running_'.length), stored];
  if (name !== 'weight') return ['params', name, stored];
  if (rank === 1) return ['params', 'scale', stored];
  // A state dict does not say what its modules are, so change this to suit the model.
  if (/^(embed|.*embeddings?$|wte$|wpe$)/.test(module)) return ['params', 'embedding', stored];
  // [out, in, ...window] becomes [...window, in, out].
  return ['params', 'kernel', transpose(stored, [...[...Array(rank).keys()].slice(2), 1, 0])];
}

function transform(model) {
  const variables = new Map();
  for (const path of model.keys()) {
    const modules = path.split('.');
    const last = modules.pop();
    const [collection, name, leaf] = toFlax(modules.at(-1), last, model.get(path)) ?? [];
    if (leaf) variables.set([collection, ...modules, name].join('.'), leaf);
  }
  return Object.fromEntries(variables);
}

const { tensorCount, path } = await convert(source, destination, {
  transform,
  rename: ([name]) => name.split('.'),
});
console.log(`Wrote ${tensorCount} tensors to ${path}.`);
