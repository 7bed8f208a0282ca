// Times saves of jax-js and TensorFlow.js tensors on the host, beside typed arrays.
// Usage: node dist/bench/frameworks.js [runs] [kinds...], after scripts/install-frameworks.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { jaxAdapter } from '../lib/adapters/jax.js';
import { tfjsAdapter } from '../lib/adapters/tfjs.js';
import { formatTable } from '../lib/base/text.js';
import { CheckpointManager, registerAdapter, save } from '../lib/index.js';
import { median, processorTimed, timed } from './contender.js';
import { milliseconds } from './report.js';
import { generate, type LeafSpec } from './workloads.js';

const [runs = '5', ...chosen] = process.argv.slice(2);
const jax = await import('@jax-js/jax' as string);
const tf = await import('@tensorflow/tfjs' as string);
await import('@tensorflow/tfjs-backend-wasm' as string);
await Promise.all([jax.init('cpu', 'wasm'), tf.setBackend('wasm')]);
registerAdapter(jaxAdapter(jax));
registerAdapter(tfjsAdapter(tf));

const kinds: Record<string, (values: Float32Array) => object & { dispose?(): void }> = {
  typed: (values) => values,
  'jax-cpu': (values) => jax.numpy.array(values, { device: 'cpu' }),
  'jax-wasm': (values) => jax.numpy.array(values, { device: 'wasm' }),
  'tfjs-wasm': (values) => tf.tensor(values),
};

/** The medians of the blocked, the durable and the processor time, after a first round. */
async function measure(start: (round: number) => Promise<unknown>): Promise<string[]> {
  const samples: number[][] = [];
  for (let round = 0; round <= Number(runs); round++) {
    const [processorMs, [durableMs, blockedMs]] = await processorTimed(() =>
      timed(async () => {
        const calledAt = performance.now();
        const commit = start(round);
        const returnedAt = performance.now();
        await commit;
        return returnedAt - calledAt;
      }),
    );
    if (round > 0) samples.push([blockedMs, durableMs, processorMs]);
  }
  return [0, 1, 2].map((i) => milliseconds(median(samples.map((sample) => sample[i]))));
}

const rows = [['', '', '', 'blocked', 'durable', 'processor']];
for (const [count, length] of [
  [16, 2 ** 22],
  [5000, 2 ** 10],
]) {
  const spec = { shape: [length], dtype: 'float32', deviation: 0.02 } as const;
  const specs = Array.from({ length: count }, (_, i): LeafSpec => ({ ...spec, name: `w${i}` }));
  const values = Object.values(generate(specs)).map(({ data }) => data as Float32Array);
  for (const kind of chosen.length > 0 ? chosen : Object.keys(kinds)) {
    const state = values.map(kinds[kind]);
    const directory = mkdtempSync(join(tmpdir(), 'tensorkeep-bench-'));
    const row = (way: string, times: string[]): number =>
      rows.push([`${count} x ${length}`, kind, way, ...times]);
    for (const snapshot of ['copy', 'borrow'] as const) {
      const path = join(directory, snapshot);
      row(snapshot, await measure((round) => save(`${path}${round}`, state, { snapshot })));
    }
    const manager = await CheckpointManager.open(join(directory, 'run'), { incremental: false });
    row('manager', await measure((round) => manager.save(round, state)));
    await manager.close();
    rmSync(directory, { recursive: true });
    for (const tensor of state) tensor.dispose?.();
  }
}
console.log(formatTable(rows));
