import { inNaturalOrder } from '../base/text.js';
import { runOperation } from '../engine/operation.js';
import type { LateMetrics } from '../engine/records.js';
import { childOf } from '../storage/location.js';
import { classify, type Finding, type Kind, kindOfDirectory } from './classify.js';
import { parseStepName, SET_ASIDE } from './layout.js';

/** Something in a directory, and what it is. */
export interface Entry extends Finding {
  readonly name: string;
  readonly path: string;
  readonly lateMetrics?: LateMetrics;
}

export interface NumberedEntry extends Entry {
  readonly step: number;
}

/** All that has the name of a step in one directory. The lists are in the order of the numbers. */
export interface Survey {
  readonly path: string;
  /** What the names of its steps begin with. */
  readonly stem: string;
  /** The entries that are sound or damaged; one for each number. */
  readonly steps: readonly NumberedEntry[];
  /** The entries that are unfinished or foreign, and further names of a step, such as `007` beside `7`. */
  readonly extras: readonly NumberedEntry[];
  /** The names of everything else, for {@link readStrays}. */
  readonly otherNames: readonly string[];
}

/** Everything in a directory, on a disk or in a store. */
export function listDirectory(path: string): Promise<string[]> {
  return runOperation({ context: `Cannot list ${path}` }, (addon) => addon.run.list(path));
}

/** Leaves out what has gone since it was listed, or is on a store and not committed. */
export async function readEntries(directory: string, names: readonly string[]): Promise<Entry[]> {
  if (names.length === 0) return [];
  const paths = names.map((name) => childOf(directory, name));
  const all = await runOperation({ context: `Cannot read ${directory}` }, (addon) =>
    addon.run.readSteps(directory, paths),
  );
  return all.flatMap((files, i) =>
    files.kind === 'absent'
      ? []
      : {
          name: names[i],
          path: paths[i],
          lateMetrics: files.lateMetrics,
          ...classify(names[i], files),
        },
  );
}

export const isStep = ({ condition }: Entry): boolean =>
  condition === 'sound' || condition === 'damaged';

function damaged(entry: NumberedEntry, message: string): NumberedEntry {
  return { ...entry, condition: 'damaged', problem: { code: 'CORRUPT', message } };
}

/** Chooses the entry that stands for each number, and finds what shows only beside other steps. */
export function separate(entries: NumberedEntry[]): Pick<Survey, 'steps' | 'extras'> {
  const rank = ({ condition }: Entry): number => Number(condition !== 'sound');
  entries.sort((a, b) => a.step - b.step || rank(a) - rank(b) || a.name.length - b.name.length);
  const steps: NumberedEntry[] = [];
  const extras: NumberedEntry[] = [];
  for (const entry of entries) {
    const last = steps.at(-1);
    if (!isStep(entry) || last?.step !== entry.step) {
      (isStep(entry) ? steps : extras).push(entry);
      continue;
    }
    extras.push(entry);
    if (entry.condition === 'sound' && entry.saveId !== last.saveId) {
      const message = `${last.name} and ${entry.name} are different saves under one number`;
      steps[steps.length - 1] = damaged(last, message);
    }
  }
  let before: NumberedEntry | undefined;
  const checked = steps.map((entry) => {
    if (entry.condition !== 'sound') return entry;
    const problem = before && conflictWith(before, entry);
    if (problem) return damaged(entry, problem);
    before = entry;
    return entry;
  });
  return { steps: checked, extras };
}

/** The name that a step was saved under, taken apart. */
export const savedAs = ({ notes }: Entry): ReturnType<typeof parseStepName> =>
  parseStepName(notes.name ?? '');

/** Why a step that is sound by itself cannot follow the sound one before it. */
export function conflictWith(before: NumberedEntry, entry: NumberedEntry): string | undefined {
  if (before.saveId !== '' && entry.saveId === '' && entry.kind === 'step')
    return `it has no _CHECKPOINT_METADATA, though ${before.name} has`;
  const original = savedAs(entry)?.step ?? entry.step;
  const isOlder =
    original !== entry.step &&
    original < (savedAs(before)?.step ?? before.step) &&
    Number(entry.time) <= Number(before.time);
  return isOlder ? `it was saved as ${entry.notes.name}, before ${before.name}` : undefined;
}

/** Not worth a look: our own locks and unfinished saves; and logs and pictures, which are often many. */
const isOrdinary = (name: string): boolean =>
  /^(\..*)?\.tensorkeep-|^\._/s.test(name) ||
  name === SET_ASIDE ||
  /\.(txt|log|out|err|md|csv|tsv|jsonl?|ya?ml|toml|png|jpe?g|gif|svg|wav|mp4|py|[cm]?[jt]s|sh)$|tfevents/i.test(
    name,
  );

/** The entries among the names that hold anything like a checkpoint, in natural order. */
export async function readStrays(directory: string, names: readonly string[]): Promise<Entry[]> {
  const entries = await readEntries(
    directory,
    names.filter((name) => !isOrdinary(name)).sort(inNaturalOrder),
  );
  const isNamedLikeStep = (name: string): boolean =>
    /^\d+$|(ckpt|checkpoint|step|epoch)[_-]*\d/i.test(name);
  return entries.filter(({ kind, name }) => !/^(other|empty)$/.test(kind) || isNamedLikeStep(name));
}

/** A place that is given for a run, and is none. */
type WrongPlace = Extract<Kind, 'step' | 'checkpoint' | 'part'> | 'item';

/** Says whether a directory with these names is a checkpoint or lies within one, and so is no run. */
export async function wrongPlace(
  path: string,
  names: readonly string[],
): Promise<WrongPlace | undefined> {
  const kind = kindOfDirectory({ names, directories: [] });
  const [, above, parent, name] = /^(.*)\/([^/]+)\/([^/]+)$/.exec(path) ?? [];
  const mayBePart = /^(d|metrics|array_metadatas|ocdbt\.process_\d+)$/.test(name);
  // Access to a store may end at the path.
  const [outer] =
    name && (kind === 'checkpoint' || mayBePart || names.includes('metadata'))
      ? await readEntries(above || '/', [parent]).catch(() => [])
      : [];
  if (outer?.saveId && outer.layout.items.has(name)) return 'item';
  if (kind === 'step' || kind === 'checkpoint') return kind;
  return mayBePart && (outer?.kind === 'step' || outer?.kind === 'checkpoint') ? 'part' : undefined;
}

export const placeNames: Record<WrongPlace, string> = {
  step: 'one step of a run',
  item: 'one item of a step',
  checkpoint: 'one checkpoint',
  part: 'a part of a checkpoint',
};
