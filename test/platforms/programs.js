// What the scenarios run in other processes and threads. `node programs.js NAME ARGUMENT` runs one.
import { writeFileSync } from 'node:fs';
import { isMainThread, parentPort, workerData } from 'node:worker_threads';
import { CheckpointManager, everyNSteps, onPreemption, restore, save } from 'tensorkeep';

/** A state that tells of any mixture with another step's. */
export const stateAt = (step) => ({ step, w: new Uint32Array(300_000).fill(step) });

const programs = {
  /** Saves to one path until it is stopped. `${path}.ready` appears after the first. */
  async overwriteForEver(path) {
    for (let step = 1; ; step++) {
      await save(path, stateAt(step), { overwrite: true, snapshot: step % 2 ? 'copy' : 'borrow' });
      if (step === 1) writeFileSync(`${path}.ready`, '');
    }
  },

  /** Never yields, so that only the addon can hear of the signal. */
  async trainUntilPreempted(path) {
    const heard = new Promise((resolve) =>
      process.on(process.platform === 'win32' ? 'SIGINT' : 'SIGTERM', resolve),
    );
    const manager = await CheckpointManager.open(path, {
      saveWhen: [everyNSteps(2 ** 40), onPreemption()],
    });
    writeFileSync(`${path}.ready`, '');
    for (let step = 1; !manager.shouldStop; step++) manager.maybeSave(step, { step });
    const timer = setInterval(() => {}, 1000); // Waiting for a signal keeps no process alive.
    await heard;
    clearInterval(timer);
    await manager.close();
    console.log('stopped');
  },

  /** Breaks the rule of `borrow`, which shows only if nothing was copied. */
  async tryToBorrow(path) {
    let isBorrowed = false;
    for (let attempt = 0; attempt < 3 && !isBorrowed; attempt++) {
      const w = new Uint8Array(2 ** 26);
      const commit = save(path, w, { snapshot: 'borrow', overwrite: true });
      w[w.length - 1] = 1;
      await commit;
      isBorrowed = (await restore(path)).at(-1) === 1;
    }
    console.log(isBorrowed ? 'borrowed' : 'copied');
  },

  async saveAndReport(path) {
    await save(path, stateAt(7));
    parentPort.postMessage('saved');
  },
};

const [name, argument] = isMainThread ? process.argv.slice(2) : (workerData?.program ?? []);
if (Object.hasOwn(programs, name)) await programs[name](argument);

/** Dispatched to a device. */
export function addToShard({ data }, amount) {
  for (let i = 0; i < data.length; i++) data[i] += amount;
}
