// Streams inputs through a recurrent model in ONNX Runtime, stops, and goes on in a new process.
// The state is ONNX Runtime's tensor, and the weights are one of Transformers.js.
import { Tensor } from '@huggingface/transformers';
import ort from 'onnxruntime-node';
import { CheckpointManager, everyNSteps, latestN, registerAdapter } from 'tensorkeep';
import { onnxAdapter } from 'tensorkeep/onnx';
import { recurrentCell } from './onnx-model.js';
import { stopAndResume } from './stop-and-resume.js';

registerAdapter(onnxAdapter());

const width = 16;
const wave = (length, rate) => Float32Array.from({ length }, (_, i) => Math.sin(rate * i * i + 1));

async function stream(directory, lastStep) {
  const session = await ort.InferenceSession.create(recurrentCell(width));
  const manager = await CheckpointManager.open(directory, {
    saveWhen: [everyNSteps(10)],
    keep: [latestN(2)],
  });
  let { step = 0, state } = await manager.resume({
    hidden: new ort.Tensor('float32', new Float32Array(width), [1, width]),
    weights: new Tensor('float32', wave(width * width, 1), [width, width]).mul_(0.3),
  });

  const outputs = [];
  while (step++ < lastStep) {
    const { next } = await session.run({
      state: state.hidden,
      weights: state.weights.ort_tensor,
      input: new ort.Tensor('float32', wave(width, step), [1, width]),
    });
    state.hidden.dispose(); // It may still be being saved.
    state.hidden = next;
    outputs.push(next.data[0]);
    manager.maybeSave(step, state);
  }
  await manager.close();
  await session.release();
  return outputs;
}

await stopAndResume(stream, 100);
