// Averages the floating-point tensors of several checkpoints. All else is the last one's.
import { convert, openCheckpoint, weightedSum } from 'tensorkeep';

const [destination, ...paths] = process.argv.slice(2);
if (paths.length === 0) {
  console.error('Usage: node average-steps.js <destination> <checkpoint>...');
  process.exit(2);
}
const earlier = await Promise.all(paths.slice(0, -1).map((path) => openCheckpoint(path)));
const weights = paths.map(() => 1 / paths.length);

function average(stored, name) {
  if (!stored.dtype.includes('float')) return stored;
  return weightedSum([stored, ...earlier.map((step) => step.get(name))], weights);
}

const { path } = await convert(paths.at(-1), destination, {
  transform: (last) => last.map(average),
});
await Promise.all(earlier.map((step) => step.close()));
console.log(`Wrote the average of ${paths.length} checkpoints to ${path}.`);
