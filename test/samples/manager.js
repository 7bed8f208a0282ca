import {
  atEnd,
  bestN,
  CheckpointManager,
  everyNSteps,
  latestN,
  onPreemption,
  save,
} from 'tensorkeep';

const [lastStep, initialState] = [250, { w: new Float32Array(1000) }];
const train = ({ w }) => 1 / ++w[0];
const [data, history, vocabulary] = [{ position: 7 }, [0.5, 0.25], ['a', 'b']];
const pretrained = { w: new Float32Array(1000).fill(1) };
