import { CheckpointError, listProblems } from '../base/error.js';
import { listNames } from '../formats/names.js';
import { greatestNumberIn, parseStepName, prefixOf } from '../formats/run/names.js';
import {
  type Entry,
  placeNames,
  readStrays,
  type Survey,
  savedAs,
  wrongPlace,
} from '../formats/run/survey.js';

const OR_AFRESH = 'or use another directory for a fresh start';

/**
 * Sees to it that `resume` passes over nothing in silence. Throws where going on from the run's
 * `newest` step, or afresh, would be a guess; and warns of whatever else may be a later state.
 * `exampleName` is how the manager names step 7.
 */
export async function checkNothingIsMissed(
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
  const message = `The newest step of ${survey.path} that can be resumed is ${newest}, though these may be later:${listProblems(problems)}`;
  process.emitWarning(new CheckpointError('MISMATCH', message, { problems }));
}

const whyNoStep = ({ problem, notes }: Entry): string =>
  problem?.message ??
  (notes.name ? `it was saved as ${notes.name}` : "it is not named as the run's steps are");

/** As against a step of another run in the same directory, or a copy that is kept under a word such as `best`. */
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
