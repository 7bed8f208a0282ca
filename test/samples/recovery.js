import { CheckpointManager } from 'tensorkeep';

const initialState = { w: new Float32Array(4) };
