import { CheckpointError } from '../base/error.js';
import { formatBytes } from '../base/text.js';
import { runOperation } from '../engine/operation.js';
import type { NumberedEntry } from '../formats/run/survey.js';
import { RunLock } from '../manager/run-lock.js';
import { type StepInfo, stepOutline } from '../manager/step-info.js';
import { childOf, localPathOf } from '../storage/location.js';
import { diskUse, measureSteps } from './disk-use.js';
import { untilInterrupted } from './exit.js';
import { type Run, readRun } from './runs.js';
import { oneLine, paint } from './terminal.js';
import { verifyStep } from './verify.js';

/** What a command is to do to a run. */
export interface RemovalPlan {
  /** In the order in which they go. */
  readonly steps: readonly StepInfo[];
  /** What has a step's name and is no step. It is set aside, not deleted. */
  readonly obstacles: readonly NumberedEntry[];
  /** Steps that the run relies on afterwards. Nothing is removed unless they verify. */
  readonly needed: readonly StepInfo[];
}

/** What was done, or in a dry run what would be. */
export interface Removal {
  readonly steps: readonly { step: number; path: string; bytes: number }[];
  readonly setAside: readonly { step: number; path: string; reason: string; to?: string }[];
  readonly freedBytes: number;
  /** In a dry run, the error that `--delete` would end with. */
  readonly refusal?: Pick<CheckpointError, 'code' | 'message' | 'problems'>;
}

export const NOTHING_REMOVED: Removal = { steps: [], setAside: [], freedBytes: 0 };

const liveRun = (path: string): CheckpointError =>
  new CheckpointError(
    'ALREADY_EXISTS',
    `${path} is being written by a live run, so no step was deleted; try again when that has ended`,
  );

async function findRefusal({ steps, needed }: RemovalPlan): Promise<CheckpointError | undefined> {
  for (const info of steps.length > 0 ? needed : []) {
    const verdict = await verifyStep(info);
    if (verdict.status === 'ok') continue;
    const { code, message, problems } = verdict.error;
    return new CheckpointError(
      code,
      `No step was deleted, since step ${info.step}, which was to stay, cannot be read. ${message}`,
      { problems },
    );
  }
  return undefined;
}

const NOT_PART_OF_STEP = 'it is no part of the step';

const describeObstacle = ({ step, path, problem }: NumberedEntry): Removal['setAside'][number] => ({
  ...{ step, path },
  reason: problem?.message ?? 'it is another name of that step',
});

/** What users have put into the steps. The engine sets it aside as it removes them. */
async function findForeignFiles(steps: readonly StepInfo[]): Promise<Removal['setAside']> {
  const found = [];
  for (const info of steps) {
    const { step, path } = info;
    const names = await runOperation({ context: `Cannot list ${path}` }, (addon) =>
      addon.findForeignFiles(stepOutline(info)),
    );
    for (const name of names)
      found.push({ step, path: childOf(path, name), reason: NOT_PART_OF_STEP });
  }
  return found;
}

async function describePlan(path: string, plan: RemovalPlan): Promise<Removal> {
  const foreign = await findForeignFiles(plan.steps);
  const kept = new Set(foreign.map((file) => file.path));
  const sizes = await measureSteps(plan.steps, kept);
  const steps = plan.steps.map(({ step, path }, i) => ({ step, path, bytes: sizes[i].ownBytes }));
  return {
    steps,
    setAside: [...plan.obstacles.map(describeObstacle), ...foreign],
    // On a disk, files that only these steps share are freed too.
    freedBytes: localPathOf(path)
      ? diskUse(
          steps.map((step) => step.path),
          kept,
        ).ownBytes
      : steps.reduce((sum, { bytes }) => sum + bytes, 0),
  };
}

/** A dry run makes every check that the real one does, and so tells what that will do. */
export async function removeSteps(
  run: Run,
  planFor: (run: Run) => RemovalPlan,
  isDryRun: boolean,
): Promise<Removal> {
  const { path, stem } = run.survey;
  const draft = planFor(run);
  if (draft.steps.length + draft.obstacles.length === 0) return NOTHING_REMOVED;
  if (isDryRun) {
    const refusal = (await RunLock.isTaken(path)) ? liveRun(path) : await findRefusal(draft);
    if (!refusal) return describePlan(path, draft);
    const { code, message, problems } = refusal;
    return { ...NOTHING_REMOVED, refusal: { code, message, problems } };
  }

  const lock = await RunLock.take(path).catch((error: CheckpointError) => {
    throw error.code === 'ALREADY_EXISTS' ? liveRun(path) : error;
  });
  try {
    // A writer may have come and gone since the run was read.
    const plan = planFor(await readRun(path, stem));
    const refusal = await findRefusal(plan);
    if (refusal) throw refusal;
    const removal = await describePlan(path, plan);
    return await untilInterrupted(async (signal) => {
      const setAside = [];
      for (const entry of plan.obstacles)
        setAside.push({ ...describeObstacle(entry), to: await lock.setAside(entry.path) });
      for (const info of plan.steps) {
        for (const { from, to } of signal.aborted ? [] : await lock.remove([stepOutline(info)]))
          setAside.push({ step: info.step, path: from, reason: NOT_PART_OF_STEP, to });
      }
      return { ...removal, setAside };
    });
  } finally {
    await lock.release();
  }
}

/** For a table of four columns. `why` says why a step goes. */
export function removalRows(
  { steps, setAside }: Removal,
  isDryRun: boolean,
  why: string,
): string[][] {
  return [
    ...setAside.map(({ path, reason, to }) => [
      paint('yellow', isDryRun ? 'would set aside' : 'set aside'),
      oneLine(path),
      oneLine(to ? `${reason}; now at ${to}` : reason),
      '',
    ]),
    ...steps.map(({ path, bytes }) => [
      paint('red', isDryRun ? 'would remove' : 'removed'),
      oneLine(path),
      why,
      formatBytes(bytes),
    ]),
  ];
}

/** The last lines of a report. */
export function conclusion(
  { refusal, freedBytes }: Removal,
  isDryRun: boolean,
  isIdle: boolean,
): string {
  const freed = formatBytes(freedBytes);
  const dryRun = `This was a dry run. Add --delete to free ${freed}.`;
  if (refusal)
    return `With --delete, this would fail: ${refusal.message}\n${isIdle ? 'This was a dry run.' : dryRun}`;
  if (isIdle) return 'Nothing to remove.';
  return isDryRun ? dryRun : `Freed ${freed}.`;
}
