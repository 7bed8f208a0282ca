// A run's history tells its branches apart, so that steps which it has left behind stay behind when
// a stale disk or the mirror still has them. docs/format.md specifies what is stored.

import { CheckpointError } from '../base/error.js';
import { groupBy } from '../base/group.js';
import { isIntegerIn } from '../base/options.js';
import { fieldsOf } from '../format/files.js';
import { withinBudget } from '../format/json-cost.js';
import { type Branch, parseBranch } from './notes.js';
import type { NumberedEntry } from './survey.js';

/** Older branches are forgotten, and so a disk that has been stale for as many restarts is trusted. */
const MOST_BRANCHES = 1000;

/** A History is what the file `.tensorkeep-history` holds for the steps of one stem. */
export interface History {
  /** The run's directory and its mirror, as the last manager with a mirror had them. */
  readonly path?: string;
  readonly mirror?: string;
  /** The highest number that a branch has been given, whether or not it has saved a step. */
  readonly count: number;
  readonly branches: readonly Branch[];
}

/** The histories in the text of one file, by stem. A damaged file's text is empty. */
export function parseHistories(text: string): Map<string, History> {
  const histories = Object.entries(fieldsOf(JSON.parse(withinBudget(text || '{}')))).map(
    ([stem, json]) => {
      const { path, mirror, count, branches } = fieldsOf(json);
      const history: History = {
        ...(typeof path === 'string' && typeof mirror === 'string' && { path, mirror }),
        count: isIntegerIn(count, 0) ? count : 0,
        branches: Array.isArray(branches) ? branches.flatMap((one) => parseBranch(one) ?? []) : [],
      };
      return [stem, history] as const;
    },
  );
  return new Map(histories);
}

/** A run's own directory or its mirror, with the steps and the history that were found there. */
interface Found {
  readonly path: string;
  readonly steps: readonly NumberedEntry[];
  readonly history: History | undefined;
}

type Branches = ReadonlyMap<string, Branch>;

const byId = (branches: readonly (Branch | undefined)[]): Branches =>
  new Map(branches.flatMap((branch) => (branch ? [[branch.id, branch]] : [])));

const highest = (numbers: readonly number[]): number => numbers.reduce((a, b) => Math.max(a, b), 0);

/** A branch and its ancestors, as far as they are known. */
function lineOf(head: Branch | undefined, all: Branches): Branch[] {
  const line: Branch[] = [];
  for (let branch = head; branch && branch.number < (line.at(-1)?.number ?? Infinity); ) {
    line.push(branch);
    branch = all.get(branch.parent ?? '');
  }
  return line;
}

const unrelated = (places: readonly Found[], problem: string): CheckpointError =>
  new CheckpointError(
    'MISMATCH',
    `${places[0].path} and its mirror ${places[1].path} ${problem}; remove the steps that are not wanted, or use another mirror`,
  );

/**
 * Finds the steps of a run and its mirror that the run has left behind, and the history that holds for
 * both places. Throws if that would be a guess.
 *
 * The run is on the highest branch that has a step, and a step belongs to it if it is on that branch's
 * line. A removal counts too, but only in a place that has not heard of it. In any other, the step is
 * there because someone has put it back, or because the removal was cut off.
 */
export function reconcile(places: readonly Found[]): {
  abandoned: Set<NumberedEntry>;
  history: History;
} {
  const saved = places.map(({ steps }) => [
    ...byId(steps.map(({ notes }) => notes.branch)).values(),
  ]);
  const known = places.map(({ history }, i) => byId([...saved[i], ...(history?.branches ?? [])]));
  const all = byId(known.flatMap((branches) => [...branches.values()]));
  const counts = places.map(({ history }, i) =>
    highest([history?.count ?? 0, ...[...known[i].values()].map(({ number }) => number)]),
  );
  // Only the mirror's numbers put the branches of two places in order.
  const [here, there = []] = saved.map((own, i) => own.filter(({ id }) => !known[1 - i]?.has(id)));
  if (here.some((one) => there.some((other) => !one.isMirrored || one.run !== other.run)))
    throw unrelated(places, 'have each gone on without the other');

  const abandoned = new Set<NumberedEntry>();
  for (const [i, { steps }] of places.entries()) {
    const news = [...all.values()].filter(({ id, removed }) => removed && !known[i].has(id));
    const wentOnAlone = i === 0 && here.some(({ isMirrored }) => !isMirrored);
    const rewinds = news.filter(({ isRewind }) => isRewind && !wentOnAlone);
    const heads = [...rewinds, ...saved.flat()].sort((a, b) => a.number - b.number);
    const lines = new Map<string | undefined, Branch[]>();
    for (const group of groupBy(steps, ({ notes }) => notes.branch?.id).values()) {
      // A step of another program is taken to be as recent as its place.
      const { branch } = group[0].notes;
      const { number = counts[i], run } = branch ?? {};
      const isOfRun = (one: Branch): boolean => (run ?? one.run) === one.run;
      const line = lines.get(run) ?? lineOf(heads.findLast(isOfRun), all);
      lines.set(run, line);
      const isOnLine = !branch || line.some(({ id }) => id === branch.id);
      const later = isOnLine ? line.filter((one) => one.number > number) : line;
      const end = Math.min(...later.map(({ after }) => after));
      if (!branch && end < 0 && !rewinds.some(({ after }) => after < 0))
        throw unrelated(places, 'hold different runs');
      const removals = news.filter((one) => one.number > number && isOfRun(one));
      const removed = new Set(removals.flatMap((one) => one.removed ?? []));
      for (const entry of group)
        if (entry.step > end || removed.has(entry.step)) abandoned.add(entry);
    }
  }
  const branches = [...all.values()].sort((a, b) => a.number - b.number).slice(-MOST_BRANCHES);
  const { path, mirror } = places[0].history ?? {};
  return { abandoned, history: { path, mirror, count: highest(counts), branches } };
}

const randomId = (): string => crypto.randomUUID().slice(-12);

/** The branch that goes on after a step. `parent` is the newest branch among the steps up to that. */
export function nextBranch(history: History, parent: Branch | undefined, after: number): Branch {
  const run = (parent ?? history.branches.at(-1))?.run ?? crypto.randomUUID();
  return { run, number: history.count + 1, id: randomId(), after, parent: parent?.id };
}
