// Adds a LoRA, as PEFT saves it, to the weights of a Hugging Face model. The result is a model's folder.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { convert, matmul, openCheckpoint, transpose, weightedSum } from 'tensorkeep';

const [base, folder, destination] = process.argv.slice(2);
if (!destination) {
  console.error('Usage: node merge-lora.js <model> <folder of the adapter> <destination>');
  process.exit(2);
}
const config = JSON.parse(readFileSync(join(folder, 'adapter_config.json'), 'utf8'));
if (Object.keys(config.alpha_pattern ?? {}).length > 0)
  throw new Error('This example takes only adapters with one alpha');
const adapter = await openCheckpoint(join(folder, 'adapter_model.safetensors'));

/** W + scale × B A, where B is [out, rank] and A is [rank, in]. */
function merge(weight, down, up) {
  const [rank] = down.shape;
  const scale = config.lora_alpha / (config.use_rslora ? Math.sqrt(rank) : rank);
  // GPT-2 keeps its weights as [in, out].
  const change = config.fan_in_fan_out ? matmul(transpose(down), transpose(up)) : matmul(up, down);
  return weightedSum([weight, change], [1, scale]);
}

let merged = 0;
function transform(model) {
  const tree = model.map((weight, name) => {
    const module = `base_model.model.${name.replace(/\.weight$/, '')}`;
    if (!adapter.has(`${module}.lora_A.weight`)) return weight;
    merged++;
    const [down, up] = ['A', 'B'].map((half) => adapter.get(`${module}.lora_${half}.weight`));
    return merge(weight, down, up);
  });
  if (2 * merged === adapter.tensors.length) return tree;
  throw new Error('The adapter has tensors that are no LoRA of a weight of this model');
}

await convert(base, destination, { transform, maxShardBytes: 5e9 });
await adapter.close();
console.log(`Merged ${merged} weights into ${destination}.`);
