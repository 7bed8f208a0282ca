// What the examples share: one run in two processes, compared with an unbroken one.
import { deepStrictEqual } from 'node:assert';
import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/** `run(directory, lastStep)` goes on from what is in the directory, and returns a number a step. */
export async function stopAndResume(run, steps) {
  const { EXAMPLE_PART } = process.env;
  if (EXAMPLE_PART) {
    console.log(JSON.stringify(await run(...JSON.parse(EXAMPLE_PART))));
    return;
  }
  const directory = mkdtempSync(join(tmpdir(), 'tensorkeep-example-'));
  const runInNewProcess = (lastStep) =>
    JSON.parse(
      execFileSync(process.execPath, process.argv.slice(1), {
        env: { ...process.env, EXAMPLE_PART: JSON.stringify([join(directory, 'run'), lastStep]) },
      }),
    );
  try {
    const first = runInNewProcess(steps / 2);
    console.log(`One process did ${first.length} steps, from ${first[0]} to ${first.at(-1)}.`);
    const second = runInNewProcess(steps);
    console.log(`The next resumed and did ${second.length} more, to ${second.at(-1)}.`);
    deepStrictEqual([...first, ...second], await run(join(directory, 'unbroken'), steps));
    console.log('Every step equals that of an unbroken run, bit for bit.');
  } finally {
    rmSync(directory, { recursive: true });
  }
}
