import { fork } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { formatBytes } from '../lib/base/text.js';
import { dispose, exportSafetensors, restore } from '../lib/index.js';
import { fitsOneRead } from './baselines.js';
import type { Scenario } from './contender.js';
import { readIntoPageCache } from './machine.js';
import { startIfInstalled } from './python.js';
import { milliseconds, ratio } from './report.js';
import { medianMs, timed } from './rounds.js';
import { generate, leafSpecs } from './workloads.js';

const PROCESSES = 4;

async function timeMapping(file: string): Promise<number> {
  const [ms, model] = await timed(() => restore(file, { mmap: true }));
  dispose(model);
  return ms;
}

/** The summed proportional set size of processes that have each mapped `file`, or nothing. */
async function memoryOfProcesses(...file: [string?]): Promise<number> {
  const program = new URL('./mmap-process.js', import.meta.url);
  const children = Array.from({ length: PROCESSES }, () => fork(program, file as string[]));
  try {
    await Promise.all(
      children.map((child) => Promise.race([once(child, 'message'), once(child, 'exit')])),
    );
    const rollups = children.map(({ pid }) => readFileSync(`/proc/${pid}/smaps_rollup`, 'utf8'));
    return rollups.reduce((sum, text) => sum + 1024 * Number(/^Pss:\s*(\d+)/m.exec(text)?.[1]), 0);
  } finally {
    for (const child of children) child.kill();
  }
}

/** Maps a file that the page cache has, beside Python's safetensors and `torch.load(mmap=True)`. */
export const mmap: Scenario = async ({ directory, runs, size }) => {
  const [file, pickle] = ['model.safetensors', 'model.pt'].map((name) => join(directory, name));
  using python = startIfInstalled('Python', 'models', 'load_mapped.py');
  const figures: Record<string, number> = {};
  const lines: string[] = [];
  for (const workload of ['adam', 'many'] as const) {
    const specs = leafSpecs(workload, size && (workload === 'many' ? size / 32 : size));
    await exportSafetensors(file, generate(specs), { overwrite: true });
    await readIntoPageCache(file);
    const { size: bytes } = statSync(file);
    const measure = (way: string, time: () => Promise<number>): Promise<number> =>
      medianMs(`${workload} by ${way}`, runs, time);
    const mapMs = await measure('a mapping', () => timeMapping(file));
    figures[`${workload}Ms`] = mapMs;
    let comparison = '';
    if (fitsOneRead(bytes, 'readFileSync')) {
      const readMs = await measure(
        'readFileSync',
        async () => (await timed(() => readFileSync(file)))[0],
      );
      figures[`${workload}ReadMs`] = readMs;
      comparison = `: ${ratio(mapMs, readMs, 3)} readFileSync`;
    }
    lines.push(
      `${workload}, ${formatBytes(bytes)} in ${specs.length} tensors, maps in ${milliseconds(mapMs)}${comparison}.`,
    );
    if (python) {
      await python.ask({ file: pickle, source: file });
      const times = {
        PythonMs: await measure('safetensors', () => python.ask({ file })),
        PickleMs: await measure('a mapping of .pt', () => timeMapping(pickle)),
        TorchMs: await measure('torch.load', () => python.ask({ file: pickle })),
      };
      for (const [name, ms] of Object.entries(times)) figures[workload + name] = ms;
      lines.push(
        `Python's safetensors takes ${milliseconds(times.PythonMs)}. As a .pt file it maps in ${milliseconds(times.PickleMs)}, and with torch.load in ${milliseconds(times.TorchMs)}.`,
      );
    }
    if (workload === 'adam' && process.platform === 'linux') {
      figures.copies = ((await memoryOfProcesses(file)) - (await memoryOfProcesses())) / bytes;
      lines.push(`${PROCESSES} processes hold ${figures.copies.toFixed(2)} copies between them.`);
    }
  }
  return { figures, summary: lines.join('\n') };
};
