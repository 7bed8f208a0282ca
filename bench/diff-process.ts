// A process of `bench diff`. It times the command for each pair of paths that it is sent. The benchmark
// cannot, since a spawn first copies the page tables of its parent, and so of all the tensors.
import { spawnSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';

const program = fileURLToPath(new URL('../lib/cli/main.js', import.meta.url));

process.on('message', (paths: string[]) => {
  const start = performance.now();
  const { status } = spawnSync(process.execPath, [program, 'diff', ...paths], { stdio: 'ignore' });
  // The callback takes the error of a benchmark that has been stopped meanwhile.
  process.send?.([performance.now() - start, status], () => {});
});
