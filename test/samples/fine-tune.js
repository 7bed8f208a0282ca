import { mkdirSync, writeFileSync } from 'node:fs';
import * as tensorkeep from 'tensorkeep';

// A model in the Hub's cache, which is all that offline mode reads.
Object.assign(process.env, { HF_HUB_OFFLINE: '1', HF_HUB_CACHE: `${process.cwd()}/hub` });
const [repository, commit] = ['hub/models--owner--name', 'a'.repeat(40)];
mkdirSync(`${repository}/refs`, { recursive: true });
writeFileSync(`${repository}/refs/main`, commit);
const zeros = (rows) =>
  tensorkeep.tensor(new Uint16Array(rows * 512), { dtype: 'bfloat16', shape: [rows, 512] });
await tensorkeep.exportSafetensors(`${repository}/snapshots/${commit}/model.safetensors`, {
  'encoder.weight': zeros(512),
  'classifier.weight': zeros(10),
});
writeFileSync(`${repository}/snapshots/${commit}/config.json`, '{}');
