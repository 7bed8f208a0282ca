// A sweep whose 400 trials each have the same model in their configuration. It is stored once.
// Usage: node examples/sweep.js [megabytes of the model]
import { randomFillSync } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { CheckpointManager } from 'tensorkeep';

const megabytes = Number(process.argv[2] ?? 100);
const model = {
  layers: Array.from({ length: 100 }, () => randomFillSync(new Uint8Array(megabytes * 10_000))),
};
const trials = Array.from({ length: 400 }, (_, id) => ({
  id,
  config: { model, rate: 1 / (id + 2) },
}));

const directory = mkdtempSync(join(tmpdir(), 'tensorkeep-example-'));
const manager = await CheckpointManager.open(directory);
const { storedBytes, totalMs } = await manager.save(1, { trials });
console.log(
  `400 trials with a model of ${megabytes} MB each: saved in ${(storedBytes / 1e6).toFixed(2)} MB and ${totalMs.toFixed(0)} ms.`,
);

trials[0].loss = 0.5;
const { writtenBytes } = await manager.save(2, { trials });
console.log(
  `The next step wrote ${(writtenBytes / 1e6).toFixed(2)} MB, since the model had not changed.`,
);

const back = await manager.restore();
if (back.trials[0].config.model !== back.trials[399].config.model)
  throw new Error('The model was duplicated');
console.log('After a restore, the trials still share one model.');
await manager.close();
rmSync(directory, { recursive: true });
