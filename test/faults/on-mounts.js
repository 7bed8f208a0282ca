// Run by file-systems.test.ts, in the directory that has its mounts.
import { readdirSync } from 'node:fs';
import { CheckpointManager, latestN, restore, save } from 'tensorkeep';

const found = {};
for (const path of ['volume', 'bound', 'merged/a']) {
  for (const version of [2, 3])
    await save(path, { version, w: new Float32Array(1000).fill(version) }, { overwrite: true });
  found[path] = (await restore(path)).version;
}
const manager = await CheckpointManager.open('merged/run', { keep: [latestN(1)] });
for (const step of [2, 3]) await manager.save(step, { step });
await manager.close();
found.steps = readdirSync('merged/run').filter((name) => !name.startsWith('.'));
found.hidden = ['volume', 'bound', 'merged']
  .flatMap((top) => readdirSync(top, { recursive: true }))
  .filter((name) => /tensorkeep-(?!writer)/.test(name));
console.log(JSON.stringify(found));
