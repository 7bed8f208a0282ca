// One line on standard error that is drawn over and over. Pipes get none of it.

export const hasStatusLine = (): boolean => process.stderr.isTTY && process.env.TERM !== 'dumb';

let isDrawn = false;

export function drawStatus(line: string): void {
  if (!hasStatusLine()) return;
  const { stderr } = process;
  isDrawn = line !== '';
  // A line that wraps cannot be drawn over.
  stderr.write(`\r${line.slice(0, (stderr.columns || 80) - 1)}\x1b[K`);
}

export function eraseStatus(): void {
  if (isDrawn) drawStatus('');
}

/** Runs `work`, and erases the line when that or the process ends. */
export async function withStatusLine<T>(work: () => Promise<T>): Promise<T> {
  process.on('exit', eraseStatus);
  try {
    return await work();
  } finally {
    process.off('exit', eraseStatus);
    eraseStatus();
  }
}
