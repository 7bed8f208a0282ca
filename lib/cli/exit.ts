/** docs/cli.md lists these, so they are a promise. */
export const exitCodes = {
  /** The command worked, and found damage or differences. */
  found: 1,
  usage: 2,
  failed: 3,
} as const;

let stoppable: AbortController | undefined;

/** Only death by the signal makes a shell stop the loop or script that ran this process. */
export function dieBy(signal: NodeJS.Signals): void {
  process.removeAllListeners(signal).kill(process.pid, signal);
}

/** Ends the process cleanly on Ctrl-C and on SIGTERM. */
export function handleInterruptions(): void {
  for (const signal of ['SIGINT', 'SIGTERM'] as const) {
    process.on(signal, () => {
      process.once('exit', () => dieBy(signal));
      if (stoppable?.signal.aborted === false) stoppable.abort();
      else process.exit(); // Through exit(), so that temporary files are removed.
    });
  }
}

/** Ends the process when nobody reads its output any more. */
export function handleClosedOutput(): void {
  // A verdict is set before it is printed, so `diff a b | head` keeps its code.
  process.stdout.on('error', (error: NodeJS.ErrnoException) => {
    if (error.code === 'EPIPE') process.exit();
    console.error(`tensorkeep: Cannot write the output: ${error.message}`);
    process.exit(exitCodes.failed);
  });
  process.stderr.on('error', () => {});
}

/** For work that has to clean up: the first Ctrl-C aborts it and waits, and a second does not wait. */
export async function untilInterrupted<T>(work: (signal: AbortSignal) => Promise<T>): Promise<T> {
  stoppable = new AbortController();
  try {
    return await work(stoppable.signal);
  } finally {
    if (stoppable.signal.aborted) process.exit();
    stoppable = undefined;
  }
}
