import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { restore } from 'tensorkeep';
import { expect, test } from 'vitest';
import { fixtures } from '../../formats/support.js';
import { expectFailure } from '../../support/data.js';
import { scratch } from '../../support/files.js';

const weights = readFileSync(join(fixtures, 'model.safetensors'));

function folderWith(names, texts = {}) {
  const folder = scratch();
  for (const name of names) writeFileSync(join(folder, name), weights);
  for (const [name, text] of Object.entries(texts)) writeFileSync(join(folder, name), text);
  return folder;
}

test.each([
  [['model-rank-1-part-0.safetensors']],
  [['model-rank-0-part-1.safetensors']],
  [['model0-mp8.safetensors']],
  [['rank1.safetensors']],
  [['consolidated.01.pth']],
  [['pytorch_model_rank_3.bin']],
  [['model-part2.safetensors']],
  [['llama_tp_rank_1.pt']],
  [['llama-shard-00001.safetensors']],
  [['llama_rank_1.safetensors'], { 'config.json': '{"model_type": "llama"}' }],
  [['model_world_size_2_rank_0.pt']],
  [['mp_rank_01_model_states.pt']],
  [['zero_pp_rank_0_mp_rank_00_model_states.pt']],
  [['layer_00-model_00-model_states.pt']],
  [['model_00000_of_00002.safetensors']],
  [['consolidated.00.pth', 'consolidated.01.pth']],
  [['rank0.safetensors'], { 'config.json': '{"mapping": {"world_size": 2}}' }],
])(
  'the ranks in %j do not pass for the model, but each opens by its path',
  async (names, texts) => {
    const folder = folderWith(names, texts);
    await expectFailure(restore(folder), 'NOT_FOUND', /only the parts of single ranks/);
    expect(await restore(join(folder, names[0]))).toHaveProperty('w');
  },
);

test.each([
  'consolidated.00.pth',
  'rank0.safetensors',
  'model0-mp1.safetensors',
  'model_world_size_1_rank_0.pt',
  'lora_rank16.safetensors',
  'style_rank_32.safetensors',
  'part1.safetensors',
  'model_part_1.safetensors',
  'dune-part2.safetensors',
  'fold1of5.pt',
  'head.safetensors',
])('%s by itself is the model', async (name) =>
  expect(await restore(folderWith([name]))).toHaveProperty('w'),
);

test('a head beside a config does not pass for the model', () =>
  expectFailure(
    restore(folderWith(['lm_head.safetensors'], { 'config.json': '{}' })),
    'NOT_FOUND',
    /own weights are missing: it has only lm_head/,
  ));

test.each([
  ['second.safetensors', /config.json lists are missing, first second.safetensors/],
  ['../model.safetensors', /outside the checkpoint/],
])('no other file stands in for the %s that a config names', (name, message) => {
  const config = JSON.stringify({ transformers_weights: name });
  const folder = folderWith(['model.safetensors'], { 'config.json': config });
  return expectFailure(restore(folder), 'CORRUPT', message);
});

test.each([
  ['model.json', '{"weightsManifest": [{"paths": ["weights.bin"], "weights": []}],}', /not JSON/],
  ['model.json', '{"weightsManifest": [{"paths": ["../weights.bin"]}]}', /outside/],
  ['a.index.json', '{"weight_map": {"w": "weights.bin"', /not JSON/],
])('a broken %s is named as the cause, and its parts are no rivals', (name, text, message) =>
  expectFailure(restore(folderWith(['weights.bin'], { [name]: text })), 'CORRUPT', message),
);

test("a plain pickle under PyTorch's name is not taken for the model on trust", () => {
  const folder = folderWith([], {
    'pytorch_model.bin': Buffer.from('\x80\x02}U\x01aK\x01s.', 'latin1'),
    'filters.npz': readFileSync(join(fixtures, 'stored.npz')),
  });
  return expectFailure(restore(folder), 'NOT_FOUND', /one of filters.npz, pytorch_model.bin/);
});

test("a sealed folder's modules do not pass for the items of a step", async () => {
  const folder = folderWith(['model.safetensors'], { 'commit_success.txt': '1' });
  mkdirSync(join(folder, '1_Pooling'));
  writeFileSync(join(folder, '1_Pooling/config.json'), '{}');
  expect(await restore(folder)).toHaveProperty('w');
});
