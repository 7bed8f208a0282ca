import { CheckpointManager } from 'tensorkeep';

// In place of the README's program.
const trainer = await CheckpointManager.open('runs/a');
for (const step of [900, 1000])
  await trainer.save(step, { weights: new Float32Array(4).fill(1), moments: new Float32Array(4) });
await trainer.close();
