// Adds a LoRA, as PEFT saves it, to the weights of a Hugging Face model. The result is a model's folder.
// Usage: node examples/surgery/merge-lora.js <model> <folder of the adapter> <destination>
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { convert, fromNumbers, lazyTensor, openCheckpoint } from 'tensorkeep';

const [base, folder, destination] = process.argv.slice(2);
const config = JSON.parse(readFileSync(join(folder, 'adapter_config.json'), 'utf8'));
if (Object.keys(config.alpha_pattern ?? {}).length > 0)
  throw new Error('This example takes only adapters with one alpha');
const adapter = await openCheckpoint(join(folder, 'adapter_model.safetensors'));

/** W + scale × B A, where B is [out, rank] and A is [rank, in]. */
async function merge(weight, down, up) {
  const [w, a, b] = await Promise.all(
    [weight, down, up].map((one) => one.read({ cast: 'float32' })),
  );
  const [[outputs, rank], [, inputs]] = [b.shape, a.shape];
  const scale = config.lora_alpha / (config.use_rslora ? Math.sqrt(rank) : rank);
  // GPT-2 keeps its weights as [in, out].
  const [outputStride, inputStride] = config.fan_in_fan_out ? [1, outputs] : [inputs, 1];
  if (`${w.shape}` !== `${config.fan_in_fan_out ? [inputs, outputs] : [outputs, inputs]}`)
    throw new Error('The adapter was trained for a weight of another shape');
  for (let output = 0; output < outputs; output++) {
    for (let r = 0; r < rank; r++) {
      const factor = scale * b.data[output * rank + r];
      for (let input = 0; input < inputs; input++)
        w.data[output * outputStride + input * inputStride] += factor * a.data[r * inputs + input];
    }
  }
  return fromNumbers(w.data, { shape: weight.shape, dtype: weight.dtype });
}

let merged = 0;
function transform(model) {
  const tree = model.map((weight, name) => {
    const module = `base_model.model.${name.replace(/\.weight$/, '')}`;
    if (!adapter.has(`${module}.lora_A.weight`)) return weight;
    merged++;
    const [down, up] = ['A', 'B'].map((half) => adapter.get(`${module}.lora_${half}.weight`));
    return lazyTensor(weight, () => merge(weight, down, up));
  });
  if (2 * merged === adapter.tensors.length) return tree;
  throw new Error('The adapter has tensors that are no LoRA of a weight of this model');
}

await convert(base, destination, { transform, maxShardBytes: 5e9 });
await adapter.close();
console.log(`Merged ${merged} weights into ${destination}.`);
