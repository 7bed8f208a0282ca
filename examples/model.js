// A linear model with Adam, for the other examples to train.
import { tensor } from 'tensorkeep';

const [inputs, outputs] = [64, 512];

export function newState() {
  const zeros = () => tensor(new Float32Array(outputs * inputs), { shape: [outputs, inputs] });
  return {
    weights: zeros(),
    adam: { m: zeros(), v: zeros() },
    rng: Uint32Array.of(1),
    step: 0,
    loss: Number.NaN,
  };
}

function random(rng) {
  rng[0] = Math.imul(rng[0], 1664525) + 1013904223;
  return rng[0] / 2 ** 31 - 1;
}

/** One step towards the weights sin(0), sin(1), and so on. */
export function trainStep(state) {
  const [w, m, v] = [state.weights.data, state.adam.m.data, state.adam.v.data];
  const x = Float32Array.from({ length: inputs }, () => random(state.rng));
  state.step++;
  state.loss = 0;
  const rate =
    (0.05 * 0.994 ** state.step * Math.sqrt(1 - 0.999 ** state.step)) / (1 - 0.9 ** state.step);
  for (let row = 0; row < w.length; row += inputs) {
    const error = x.reduce((sum, value, i) => sum + (w[row + i] - Math.sin(row + i)) * value, 0);
    state.loss += error ** 2 / outputs;
    for (let i = row; i < row + inputs; i++) {
      const gradient = error * x[i - row];
      m[i] = 0.9 * m[i] + 0.1 * gradient;
      v[i] = 0.999 * v[i] + 0.001 * gradient ** 2;
      w[i] -= (rate * m[i]) / (Math.sqrt(v[i]) + 1e-8);
    }
  }
}
