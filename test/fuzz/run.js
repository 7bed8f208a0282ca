// Runs a target, such as metadata.js, under libFuzzer, guided by V8's block coverage.
// Usage: node run.js DRIVER TARGET [libFuzzer's arguments]
import { Session } from 'node:inspector';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';

const [driver, target, ...args] = process.argv.slice(2);
const session = new Session();
session.connect();
session.post('Profiler.enable');
session.post('Profiler.startPreciseCoverage', { callCount: true, detailed: true });
const { fuzz } = await import(`./${target}.js`); // Only what is loaded from now on is counted.

const counters = new Uint8Array(1 << 16);

function countCoverage(_error, { result }) {
  for (const { scriptId, functions } of result.filter(({ url }) =>
    /\/dist\/(lib|chunks)\//.test(url),
  )) {
    for (const { startOffset, count } of functions.flatMap(({ ranges }) => ranges)) {
      counters[(scriptId * 7919 + startOffset) % counters.length] = Math.min(count + 1, 255);
    }
  }
}

/** libFuzzer never yields, so an asynchronous target's promises are run to their end here. */
function passes(bytes) {
  let outcome = new Error('The target waits for the event loop');
  (async () => fuzz(bytes))().then(
    () => {
      outcome = undefined;
    },
    (error) => {
      outcome = error;
    },
  );
  process._tickCallback();
  if (outcome) console.error(outcome);
  else session.post('Profiler.takePreciseCoverage', countCoverage);
  return !outcome;
}

// Not from the module's own body, which is itself a microtask.
setImmediate(() => createRequire(import.meta.url)(resolve(driver)).fuzz(args, counters, passes));
