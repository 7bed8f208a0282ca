import { execFile } from 'node:child_process';
import { readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import {
  CheckpointManager,
  convert,
  exportSafetensors,
  inspect,
  restore,
  tensor,
} from 'tensorkeep';
import { expect, test } from 'vitest';
import { outputOf, root } from '../support/child.js';
import { expectSame, MiB, randomTensor } from '../support/data.js';
import { scratch } from '../support/files.js';
import { setEnv, startHub } from '../support/web.js';

const peers = process.env.TENSORKEEP_PEERS ?? join(tmpdir(), 'tensorkeep-peers');

/** Calls a function of surgery.py. It is offline, unless the test has started a Hub. */
async function python(environment, ...args) {
  const { stdout } = await promisify(execFile)(
    join(peers, environment, 'bin/python'),
    ['-B', join(root, 'test/formats/surgery.py'), ...args],
    {
      env: { ...process.env, ...(!args[0].startsWith('hub_download') && { HF_HUB_OFFLINE: '1' }) },
    },
  );
  return JSON.parse(stdout);
}

/** With a budget of 16 MiB, on a model of about 200 MB. */
async function runExample(name, ...args) {
  const output = await outputOf(
    { name, args },
    `configure({ memoryBudget: 16 * MiB });
    process.argv = ['node', name, ...args];
    const before = process.memoryUsage.rss();
    await import('./examples/surgery/' + name);
    console.log(1024 * fs.readFileSync('/proc/self/status', 'utf8').match(/VmHWM:\\s*(\\d+)/)[1] - before);`,
  );
  // V8 lets about 64 MiB of dead buffers gather before it collects them.
  expect(Number(output.split('\n').at(-1))).toBeLessThan(160 * MiB);
}

const distance = (a, b) => Math.max(...a.map((value, i) => Math.abs(value - b[i])));

test('a PyTorch model gives the same output in Flax', async () => {
  const [from, to] = ['model.pt', 'flax'].map((name) => join(scratch(), name));
  const expected = await python('models', 'torch_model', from);
  await runExample('torch-to-flax.js', from, to);
  expect((await inspect(to)).bytes).toBeGreaterThan(190 * MiB);
  expect(distance(await python('jax', 'flax_output', to), expected)).toBeLessThan(1e-3);
});

test('transformers loads a merged LoRA and converted folders, with their tokenizers', async () => {
  const directory = scratch();
  const at = (name) => join(directory, name);
  const { plain, adapted } = await python('models', 'language_model', directory);
  expect(distance(plain, adapted)).toBeGreaterThan(0.5);

  await runExample('merge-lora.js', at('base'), at('adapter'), at('merged'));
  await convert(at('pickled'), at('safe'), { format: 'safetensors' });
  await convert(at('base'), at('small'), { format: 'safetensors' });
  await convert(at('base'), at('small'), { cast: 'bfloat16', maxShardBytes: 4e7, overwrite: true });
  const loaded = await python('models', 'load_folders', ...['merged', 'safe', 'small'].map(at));
  expect(loaded).toMatchObject(
    ['float32', 'float32', 'bfloat16'].map((dtype) => ({
      dtype: `torch.${dtype}`,
      complaints: [],
    })),
  );
  expect(distance(loaded[0].logits, adapted)).toBeLessThan(1e-3);
  expect(distance(loaded[1].logits, plain)).toBeLessThan(1e-5);
  expect(distance(loaded[2].logits, plain)).toBeLessThan(0.2);
});

test('steps are averaged', async () => {
  const stateAt = (step) => ({
    layers: Array.from({ length: 48 }, (_, i) =>
      tensor(new Float32Array(MiB).fill(i + step), { shape: [1024, 1024] }),
    ),
    tokens: Int32Array.of(step),
    step,
  });
  const [run, to] = [scratch(), join(scratch(), 'average')];
  const manager = await CheckpointManager.open(run);
  for (const step of [1, 2, 6]) await manager.save(step, stateAt(step));
  await manager.close();
  await runExample('average-steps.js', to, ...['1', '2', '6'].map((step) => join(run, step)));
  expectSame(await restore(to), { ...stateAt(6), layers: stateAt(3).layers });
});

test("huggingface_hub accepts the tests' Hub, and shares its cache both ways", async () => {
  const hub = await startHub();
  const [folder, model] = [scratch(), { w: randomTensor('float32', [512, 512]) }];
  await exportSafetensors(join(folder, 'model.safetensors'), model);
  hub.push(folder);

  await restore('hf://acme/tiny');
  setEnv({ HF_HUB_OFFLINE: '1' });
  const cached = await python('models', 'hub_download', 'model.safetensors');
  expectSame(readFileSync(cached), readFileSync(join(folder, 'model.safetensors')));

  rmSync(hub.cache, { recursive: true });
  setEnv({ HF_HUB_OFFLINE: '0', HF_HUB_DISABLE_XET: '1', HF_HUB_DISABLE_TELEMETRY: '1' });
  expect(await python('models', 'hub_download', 'model.safetensors')).toBe(cached);
  hub.cdn.requests.length = 0;
  for (const offline of ['0', '1']) {
    setEnv({ HF_HUB_OFFLINE: offline });
    expectSame(await restore('hf://acme/tiny'), model);
  }
  expect(hub.cdn.requests).toEqual([]);
});

test("huggingface_hub's list of a commit's files is shared both ways", async () => {
  const [hub, folder] = [await startHub(), scratch()];
  for (const [seed, name] of ['ema', 'model'].entries()) {
    const w = randomTensor('float32', [512, 512], seed);
    await exportSafetensors(join(folder, `${name}.safetensors`), { w });
  }
  hub.push(folder);

  await restore('hf://acme/tiny/model.safetensors');
  setEnv({ HF_HUB_OFFLINE: '1' });
  expect(await python('models', 'hub_download_all', '*')).toBe('IncompleteSnapshotError');

  rmSync(hub.cache, { recursive: true });
  setEnv({ HF_HUB_OFFLINE: '0', HF_HUB_DISABLE_XET: '1', HF_HUB_DISABLE_TELEMETRY: '1' });
  expect(await python('models', 'hub_download_all', 'model.*')).toBe(null);
  setEnv({ HF_HUB_OFFLINE: '1' });
  await expect(restore('hf://acme/tiny')).rejects.toThrow(/does not hold ema.safetensors/);
});
