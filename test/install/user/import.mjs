import { fromNumbers, save } from 'tensorkeep';
import manifest from 'tensorkeep/package.json' with { type: 'json' };

await save('checkpoint', { w: fromNumbers([1, 2], { dtype: 'bfloat16' }) }, { overwrite: true });
for (const entry of Object.keys(manifest.exports).filter((name) => !name.endsWith('.json')))
  await import(`tensorkeep${entry.slice(1)}`);
console.log('saved');
