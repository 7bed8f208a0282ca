import { warn, warnOfProblems } from '../base/diagnostics.js';
import { CheckpointError, withProblems } from '../base/error.js';
import { listNames } from '../base/text.js';
import { UNFINISHED_MARK } from '../format/orbax-step.js';
import { greatestNumberIn, parseStepName, prefixOf } from '../run/layout.js';
import type { Reading, RemovalPlan, Run } from '../run/run.js';
import {
  type Entry,
  type NumberedEntry,
  placeNames,
  readStrays,
  type Survey,
  savedAs,
  wrongPlace,
} from '../run/survey.js';
import type { ResumeOptions } from './options.js';
import {
  lackedMainItem,
  type Parts,
  prepareToRestore,
  type RestoredStep,
  restoreChosen,
  warnOfFallback,
} from './restore.js';
import type { Writer } from './writer.js';

const OR_AFRESH = 'or use another directory for a fresh start';

/**
 * Sees to it that `resume` passes over nothing in silence. Throws where going on from the run's
 * `newest` step, or afresh, would be a guess; and warns of whatever else may be a later state.
 * `exampleName` is how the manager names step 7.
 */
async function checkNothingIsMissed(
  survey: Survey,
  newest: number | undefined,
  exampleName: string,
  fallback: boolean,
): Promise<void> {
  const strays = await readStrays(survey.path, survey.otherNames);
  if (newest === undefined) return checkIsFresh(survey, strays, exampleName, fallback);

  const numberOf = (stray: Entry): number => savedAs(stray)?.step ?? greatestNumberIn(stray.name);
  const laterExtras = survey.extras.filter(({ step }) => step > newest);
  // Such as `7.tar.gz`.
  const isPackedStep = ({ name }: Entry): boolean =>
    parseStepName(name.replace(/\.[a-z][\w.]*$/i, ''))?.stem === survey.stem;
  // The number in its name may be a date.
  const lastTime = survey.steps.find(({ step }) => step === newest)?.time;
  const isOldCopy = (stray: Entry): boolean =>
    !savedAs(stray) && Number(stray.time) <= Number(lastTime);
  const laterStrays = strays.filter(
    (stray) =>
      (/^(step|checkpoint|part)$/.test(stray.kind) || isPackedStep(stray)) &&
      numberOf(stray) > newest &&
      !isOldCopy(stray) &&
      (savedAs(stray)?.stem ?? survey.stem) === survey.stem,
  );
  const obstacle =
    laterExtras.find(({ kind, condition }) => kind === 'model' && condition === 'foreign') ??
    laterStrays.find((stray) => wasRenamed(stray));
  if (obstacle && !fallback) {
    throw new CheckpointError(
      'MISMATCH',
      `Cannot resume ${survey.path} from step ${newest}: "${obstacle.name}" seems to be later, but ${whyNoStep(obstacle)}. ` +
        'Rename it or move it away, or pass { fallback: true } to go on without it',
    );
  }
  // A fallback sets the extras aside, and says so itself.
  const problems = [...(fallback ? [] : laterExtras), ...laterStrays].map((entry) => ({
    file: entry.name,
    message: whyNoStep(entry),
  }));
  if (problems.length === 0) return;
  warnOfProblems(
    'MISMATCH',
    `The newest step of ${survey.path} that can be resumed is ${newest}, though these may be later:`,
    problems,
  );
}

const whyNoStep = ({ problem, notes }: Entry): string =>
  problem?.message ??
  (notes.name ? `it was saved as ${notes.name}` : "it is not named as the run's steps are");

/** Whether a stray is a renamed step, and neither a step of another run in the same directory nor a copy that is kept under a word such as `best`. */
function wasRenamed(stray: Entry): boolean {
  if (stray.condition !== 'sound' || !/\d/.test(stray.name)) return false;
  if (savedAs(stray)) return true;
  const stem = parseStepName(stray.name)?.stem;
  return stray.kind === 'step' && (stem === undefined || prefixOf(stem) === undefined);
}

async function checkIsFresh(
  { path, extras, otherNames }: Survey,
  strays: readonly Entry[],
  exampleName: string,
  fallback: boolean,
): Promise<void> {
  const refuse = (problem: string): CheckpointError =>
    new CheckpointError('MISMATCH', `${path} ${problem}`);
  const place = await wrongPlace(path, otherNames);
  if (place) {
    throw refuse(
      `is ${placeNames[place]}, not a run. Read it with restore(), or open the directory that holds the steps`,
    );
  }
  const noSteps = `has no steps named like ${exampleName}, but it has`;
  const runs = strays.filter(({ kind }) => kind === 'run').map(({ name }) => name);
  const stray = strays.findLast(({ kind }) => kind !== 'run');
  if (stray) throw refuse(`${noSteps} "${stray.name}". ${adviceOn(stray)}, ${OR_AFRESH}`);
  if (runs.length > 0)
    throw refuse(`${noSteps} runs in it: ${listNames(runs)}. Open one of those, ${OR_AFRESH}`);

  const foreign = extras.findLast(({ condition }) => condition === 'foreign');
  if (foreign) {
    throw refuse(
      `has no steps, but it has "${foreign.name}", and ${whyNoStep(foreign)}. Move that away, ${OR_AFRESH}`,
    );
  }
  if (extras.length > 0 && !fallback) {
    throw refuse(
      `has no steps, but it has "${extras[0].name}", and ${whyNoStep(extras[0])}. Pass { fallback: true } to set that aside and start afresh`,
    );
  }
}

function adviceOn({ name, kind, problem }: Entry): string {
  if (kind === 'model') return `Read that with restore() and move it away`;
  if (kind !== 'step' && kind !== 'checkpoint')
    return `It is no step: ${problem?.message}. Move it away`;
  const stem = parseStepName(name)?.stem;
  const prefix = stem === undefined ? undefined : prefixOf(stem);
  if (prefix === undefined) return 'If that is a step, rename it; if not, move it away';
  return prefix === '' ? 'Leave out stepPrefix to match' : `Set stepPrefix to '${prefix}' to match`;
}

/** A SetAside is an entry that `resume` has moved to the run's `set-aside` directory. */
export interface SetAside {
  /** The step that the entry's name stood for. */
  readonly step: number;
  /** Where it is now. */
  readonly path: string;
  /** Why it was moved. */
  readonly reason: string;
}

/** This is the result of {@link CheckpointManager.resume}. */
export interface Resumed<T> {
  /** The step that was restored, or `undefined` at a fresh start. */
  step: number | undefined;
  /**
   * The state to go on with. Plain values, such as a counter, are restored only here, and not in
   * `initial`.
   */
  state: T;
  /** The entries that were set aside, if there were any. */
  setAside?: SetAside[];
}

/** The work of `CheckpointManager.resume`. */
export async function resume<T>(
  parts: Parts,
  initial: T,
  { from = 'latest', items, ...options }: ResumeOptions,
): Promise<Resumed<T>> {
  const { run, role, writer } = parts;
  const { fallback = false } = options;
  await prepareToRestore(parts, from);
  const reading = await role.together('resume()', () => lookForLaterSteps(parts, fallback));

  const item = options.item ?? lackedMainItem(run.ledger.all());
  const demands = fallback && role.leads ? 'bytes' : 'files';
  const restored =
    run.latest() &&
    (await restoreChosen(parts, from, { ...options, item, into: initial }, demands, items));
  if (fallback && restored) await checkPlaces(run, reading, restored.step, true);
  const resumed = {
    step: restored?.step,
    state: restored ? (restored.state as T) : initial,
    ...(items && { items: restored?.items ?? items }),
  };
  if (!writer && restored) warnOfFallback(restored);
  if (!writer) return resumed;
  const isLater = ({ step }: NumberedEntry): boolean => step > (restored?.step ?? -1);
  if (!fallback && from !== 'lastFinite') {
    const later = reading.surveys.flatMap(({ extras }) => extras.filter(isLater));
    if ((await role.broadcast('resume()', `${isLeftByOrbax(later)}`)) === 'false') return resumed;
  }
  const hasLater = reading.surveys.some(({ steps, extras }) => [...steps, ...extras].some(isLater));
  // The processes of a cluster may see the directory differently, and must all make the same calls.
  const setAside = hasLater || !role.isAlone ? await setLaterAside(run, writer, restored) : [];
  if (setAside.length === 0) return resumed;
  warnOfSetAside(resumed.step, setAside, from === 'lastFinite' && !restored?.damaged.length);
  return { ...resumed, setAside };
}

/**
 * Whether some entries are all unfinished, and one has a step's name. Orbax leaves such a one in a
 * bucket when it dies, and that number could not be saved.
 */
const isLeftByOrbax = (entries: readonly NumberedEntry[]): boolean =>
  entries.every(({ condition }) => condition === 'unfinished') &&
  entries.some(({ kind, name }) => kind !== 'empty' && !name.includes(UNFINISHED_MARK));

/** Makes sure that the ledger ends where the directory does, and that nothing else there is later. */
async function lookForLaterSteps({ run, writer }: Parts, fallback: boolean): Promise<Reading> {
  const reading = await run.look();
  const [found, known] = [reading.steps.at(-1), run.latest()];
  if (!writer) run.accept(reading);
  else if (found?.path !== known?.path || (found?.damage && !known?.damage)) await writer.reload();
  // What a fallback passes over is known only once it has found a whole step.
  const newest = run.latest()?.step;
  if (!fallback || newest === undefined) await checkPlaces(run, reading, newest, fallback);
  return reading;
}

async function checkPlaces(
  run: Run,
  { surveys }: Reading,
  step: number | undefined,
  fallback: boolean,
): Promise<void> {
  for (const survey of surveys) await checkNothingIsMissed(survey, step, run.nameOf(7), fallback);
}

/** Frees the names of the steps after the restored one, so that the run can save them again. */
async function setLaterAside(
  run: Run,
  writer: Writer,
  restored: RestoredStep | undefined,
): Promise<SetAside[]> {
  const damage = new Map(restored?.damaged.map(({ file, message }) => [file, message]));
  const reasons = new Map<NumberedEntry | undefined, string>();
  const planFor = (): RemovalPlan => {
    const plan = run.planRemoval((step) => step > (restored?.step ?? -1));
    const setAside = [...plan.deleted, ...plan.setAside];
    for (const entry of setAside) {
      const { path = '', diverged } = run.ledger.get(entry.step) ?? {};
      const divergence = diverged && `it has NaN or infinity in ${diverged.leaves[0]}`;
      const reason = entry.problem?.message ?? damage.get(path) ?? divergence;
      reasons.set(entry, reason ?? 'it is later than the step that was resumed');
    }
    return { ...plan, deleted: [], setAside };
  };
  return (await writer.remove('resume()', planFor)).map(({ entry, to }) => ({
    step: entry?.step as number,
    path: to,
    reason: reasons.get(entry) as string,
  }));
}

function warnOfSetAside(
  step: number | undefined,
  setAside: readonly SetAside[],
  isForDivergence: boolean,
): void {
  const problems = setAside.map(({ path, reason }) => ({ file: path, message: reason }));
  const outcome = step === undefined ? 'Started afresh' : `Restored step ${step}`;
  const message = withProblems(`${outcome}, and set these aside:`, problems);
  if (isForDivergence) warn('TENSORKEEP_DIVERGED', message);
  else warn('CORRUPT', message, { problems });
}
