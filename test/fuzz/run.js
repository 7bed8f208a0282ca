// Runs metadata.js under libFuzzer, guided by V8's block coverage.
// Usage: node run.js DRIVER [libFuzzer's arguments]
import { Session } from 'node:inspector';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';

const [driver, ...args] = process.argv.slice(2);
const session = new Session();
session.connect();
session.post('Profiler.enable');
session.post('Profiler.startPreciseCoverage', { callCount: true, detailed: true });
const { fuzz } = await import('./metadata.js'); // Only what is loaded from now on is counted.

const counters = new Uint8Array(1 << 16);

function countCoverage(_error, { result }) {
  for (const { scriptId, functions } of result.filter(({ url }) => url.includes('/dist/lib/'))) {
    for (const { startOffset, count } of functions.flatMap(({ ranges }) => ranges)) {
      counters[(scriptId * 7919 + startOffset) % counters.length] = Math.min(count + 1, 255);
    }
  }
}

createRequire(import.meta.url)(resolve(driver)).fuzz(args, counters, (bytes) => {
  try {
    fuzz(bytes);
  } catch (error) {
    console.error(error);
    return false;
  }
  session.post('Profiler.takePreciseCoverage', countCoverage);
  return true;
});
