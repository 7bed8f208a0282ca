import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { engine } from '../lib/engine/engine.js';
import { configure, type EngineOptions, restore, save } from '../lib/index.js';
import type { Scenario } from './contender.js';
import { warmFreeMemory } from './machine.js';
import { checkRestoreInto } from './node-contenders.js';
import { ratio } from './report.js';
import { measureInTurns, timed } from './rounds.js';
import { copyOf, generate, leafSpecs, totalBytes } from './workloads.js';

/** Saves and restores with one thread on one core, and with all. Meant for a tmpfs. */
export const threads: Scenario = async ({ directory, runs, size }) => {
  const before = engine().status().settings;
  // The single thread gets one core. The I/O threads, which on a tmpfs copy, would otherwise use the rest.
  const cores = engine().status().allowedCores.slice(0, 1);
  const path = join(directory, 'threads');
  const figures: Record<string, number> = {};
  const lines = [`${before.threads} threads against one that has one core`];
  for (const name of ['adam', 'bf16', 'one'] as const) {
    const specs = leafSpecs(name, size);
    const state = generate(specs);
    const into = copyOf(state);
    const measurement = (label: string, settings: EngineOptions) => ({
      name: `${name} on ${label}`,
      async round() {
        configure({ ...settings, reserveBytes: totalBytes(specs) });
        warmFreeMemory(totalBytes(specs));
        const { totalMs: saveMs } = await save(path, state);
        const [restoreMs] = await checkRestoreInto(name, state, into, () =>
          timed(() => restore(path, { into })),
        );
        await rm(path, { recursive: true });
        return { saveMs, restoreMs };
      },
    });
    const [{ median: one }, { median: all }] = await measureInTurns(
      [measurement('one thread', { threads: 1, cores }), measurement('all threads', before)],
      runs,
    );
    Object.assign(figures, {
      [`${name}Save`]: one.saveMs / all.saveMs,
      [`${name}Restore`]: one.restoreMs / all.restoreMs,
    });
    lines.push(
      `${name} saves ${ratio(one.saveMs, all.saveMs)} and restores ${ratio(one.restoreMs, all.restoreMs)} as fast`,
    );
  }
  configure(before);
  return { figures, summary: `${lines.join('; ')}.` };
};
