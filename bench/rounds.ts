// Clocks, and the rounds and medians that all cases share.
import { Bench } from 'tinybench';
import { showStep } from './progress.js';

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

export async function timed<T>(work: () => T | Promise<T>): Promise<[ms: number, result: T]> {
  const start = performance.now();
  const result = await work();
  return [performance.now() - start, result];
}

/** Gives the processor time that `work` takes on all threads of the process. */
export async function processorTimed<T>(
  work: () => T | Promise<T>,
): Promise<[ms: number, result: T]> {
  const start = process.cpuUsage();
  const result = await work();
  const { user, system } = process.cpuUsage(start);
  return [(user + system) / 1000, result];
}

/** A Measurement gives a record of numbers for each round. */
export interface Measurement<Figures> {
  readonly name: string;
  round(isFirst: boolean): Promise<Figures>;
}

export interface Measured<Figures> {
  readonly name: string;
  readonly first: Figures;
  /** The median of each figure over the later rounds. */
  readonly median: Figures;
}

function medianOfEach<Figures extends object>(rounds: readonly Figures[]): Figures {
  const keys = Object.keys(rounds[0]) as (keyof Figures)[];
  return Object.fromEntries(
    keys.map((key) => [key, median(rounds.map((figures) => figures[key] as number))]),
  ) as Figures;
}

/**
 * Runs a first round and `runs` more. The measurements take turns, so that a machine whose speed
 * drifts treats them alike.
 */
export async function measureInTurns<Figures extends object>(
  measurements: readonly Measurement<Figures>[],
  runs: number,
): Promise<Measured<Figures>[]> {
  const bench = new Bench({ iterations: 1, time: 0, warmup: false, throws: true });
  const taken = measurements.map(({ name, round }) => {
    const rounds: Figures[] = [];
    bench.add(name, async () => rounds.push(await round(rounds.length === 0)), {
      async: true,
      beforeEach: () => showStep(`round ${rounds.length + 1} of ${runs + 1}, ${name}`),
    });
    return { name, rounds };
  });
  for (let round = 0; round <= runs; round++) {
    bench.reset();
    await bench.run();
  }
  return taken.map(({ name, rounds: [first, ...later] }) => ({
    name,
    first,
    median: medianOfEach(later),
  }));
}

/** Gives the median of each figure of `round`, after one round that does not count. */
export async function medianFigures<Figures extends object>(
  name: string,
  runs: number,
  round: () => Promise<Figures>,
): Promise<Figures> {
  return (await measureInTurns([{ name, round }], runs))[0].median;
}

/** Gives the median of the milliseconds that `time` returns, after one call that does not count. */
export async function medianMs(
  name: string,
  runs: number,
  time: () => Promise<number>,
): Promise<number> {
  return (await medianFigures(name, runs, async () => ({ ms: await time() }))).ms;
}
