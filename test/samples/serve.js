import * as tensorkeep from 'tensorkeep';

const lastStep = 2;
const trainer = await tensorkeep.CheckpointManager.open('runs/a');
for (const step of [1, 2])
  await trainer.save(step, { params: new Float32Array(4), moments: new Float32Array(4) });
await trainer.close();
