// Averages the floating-point tensors of several checkpoints. All else is the last one's.
// Usage: node examples/surgery/average-steps.js <destination> <checkpoint>...
import { convert, fromNumbers, lazyTensor, openCheckpoint } from 'tensorkeep';

const [destination, ...paths] = process.argv.slice(2);
const steps = await Promise.all(paths.map((path) => openCheckpoint(path)));

async function average(name, { shape, dtype }) {
  let sum;
  for (const step of steps) {
    const one = await step.read(name, { cast: dtype === 'float64' ? dtype : 'float32' });
    if (`${one.shape}` !== `${shape}`) throw new Error(`It has another shape in ${step.path}`);
    if (sum) for (let i = 0; i < sum.length; i++) sum[i] += one.data[i];
    else sum = one.data;
  }
  for (let i = 0; i < sum.length; i++) sum[i] /= steps.length;
  return fromNumbers(sum, { shape, dtype });
}

const { path } = await convert(paths.at(-1), destination, {
  transform: (last) =>
    last.map((stored, name) =>
      stored.dtype.includes('float') ? lazyTensor(stored, () => average(name, stored)) : stored,
    ),
});
await Promise.all(steps.map((step) => step.close()));
console.log(`Wrote the average of ${steps.length} checkpoints to ${path}.`);
