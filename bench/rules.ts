import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { type RestoreOptions, restore, save } from '../lib/index.js';
import { median, type Scenario, timed } from './contender.js';
import { milliseconds, ratio } from './report.js';

const EXPERTS = 8;
const TENSOR_BYTES = 64;

/** Restores with a rule for each tensor, against a plain restore. By default 20,000 tiny tensors. */
export const rules: Scenario = async ({ directory, runs, size = Infinity }) => {
  const layerCount = Math.min(2500, Math.ceil(size / EXPERTS / TENSOR_BYTES));
  const weight = (): Float32Array => new Float32Array(TENSOR_BYTES / 4);
  const names = Array.from(
    { length: layerCount * EXPERTS },
    (_, i) => `model.layers.${Math.floor(i / EXPERTS)}.experts.${i % EXPERTS}.weight`,
  );
  const layers = Array.from({ length: layerCount }, () => ({
    experts: Array.from({ length: EXPERTS }, () => ({ weight: weight() })),
  }));
  const globs = names.map((name) => name.replace('model.layers', '**').replace('experts', '*'));
  const cases = [
    ['flat', Object.fromEntries(names.map((name) => [name, weight()])), names],
    ['nested', { model: { layers } }, names],
    ['globs', { model: { layers } }, globs],
  ] as const;

  const path = join(directory, 'rules');
  const figures: Record<string, number> = {};
  const lines = [`${names.length} tensors with a rule each, against a plain restore`];
  for (const [name, tree, paths] of cases) {
    await save(path, tree);
    const options: RestoreOptions[] = [
      {},
      { select: paths },
      {
        rename: Object.fromEntries(paths.map((one, i) => [one, names[i].replace('model', 'net')])),
      },
      { cast: Object.fromEntries(paths.map((one) => [one, 'bfloat16'])) },
    ];
    const times = options.map((): number[] => []);
    for (let round = 0; round <= runs; round++) {
      for (const [i, each] of options.entries()) {
        const [ms] = await timed(() => restore(path, each));
        if (round > 0) times[i].push(ms);
      }
    }
    await rm(path, { recursive: true });
    const [plain, select, rename, cast] = times.map(median);
    Object.assign(figures, {
      [`${name}PlainMs`]: plain,
      [`${name}Select`]: select / plain,
      [`${name}Rename`]: rename / plain,
      [`${name}Cast`]: cast / plain,
    });
    lines.push(
      `${name} (${milliseconds(plain)}): select ${ratio(select, plain, 1)}, rename ${ratio(rename, plain, 1)}, cast ${ratio(cast, plain, 1)}`,
    );
  }
  return { figures, summary: `${lines.join('; ')}.` };
};
