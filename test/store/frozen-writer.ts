import { CheckpointManager } from 'tensorkeep';
import { onTestFinished } from 'vitest';

/**
 * Freezes the script that `start` starts as it sends the request that `isHeld` picks, and takes over its
 * run at `url`. Then lets both go on, and gives the new writer and all that the script printed.
 */
export async function takeOverFrozenWriter(proxy, url, isHeld, start) {
  const held = new Promise((resolve) => {
    proxy.rule = (request) => {
      if (!isHeld(request)) return;
      proxy.rule = () => undefined;
      return new Promise((release) => resolve(release));
    };
  });
  const { child, ended } = start();
  onTestFinished(() => void child.kill('SIGKILL'));
  const release = await held;
  child.kill('SIGSTOP');
  const successor = await CheckpointManager.open(url);
  onTestFinished(() => successor.close());
  release();
  child.kill('SIGCONT');
  return { successor, printed: (await ended).stdout };
}
