const { restore, toNumbers } = require('tensorkeep');
const { exports: entries } = require('tensorkeep/package.json');

for (const entry of Object.keys(entries)) require(`tensorkeep${entry.slice(1)}`);
restore('checkpoint').then(async ({ w }) => {
  // Both ways lead to one copy of the library, so its tensors and classes are the same.
  const { Tensor } = await import('tensorkeep');
  console.log(w instanceof Tensor, ...toNumbers(w));
});
