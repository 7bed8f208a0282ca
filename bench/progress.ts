// One line on a terminal's standard error says what the benchmark is doing. Pipes get none of it.
import { printable } from '../lib/base/text.js';

const { stderr } = process;
const isShown = stderr.isTTY && process.env.TERM !== 'dumb';
let heading = '';

function draw(line: string): void {
  // A line that wraps cannot be drawn over.
  if (isShown) stderr.write(`\r${printable(line).slice(0, (stderr.columns || 80) - 1)}\x1b[K`);
}

const erase = (): void => draw('');

/** Shows `title` and the steps of `work` while that runs, and leaves no trace. */
export async function showingProgress<T>(title: string, work: () => Promise<T>): Promise<T> {
  heading = title;
  showStep('preparing');
  process.on('exit', erase);
  try {
    return await work();
  } finally {
    process.off('exit', erase);
    erase();
  }
}

/** Call it between measurements, so that none of them includes the drawing. */
export function showStep(step: string): void {
  draw(`${heading}: ${step}`);
}

export function note(text: string): void {
  erase();
  console.error(`Note: ${text}.`);
}
