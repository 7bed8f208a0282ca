import { CheckpointManager } from 'tensorkeep';

// In place of Python, which test/orbax/ runs.
const first = await CheckpointManager.open('runs/from-python', { mainItem: 'state' });
await first.save(1, { w: new Float32Array(4) }, { jsonItems: { config: { rate: 0.1 } } });
await first.close();
