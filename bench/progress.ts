// The status line says what the benchmark is doing.
import { printable } from '../lib/base/text.js';
import { drawStatus, eraseStatus, withStatusLine } from '../lib/cli/status-line.js';

let heading = '';

/** Shows `title` and the steps of `work` while that runs, and leaves no trace. */
export function showingProgress<T>(title: string, work: () => Promise<T>): Promise<T> {
  heading = title;
  showStep('preparing');
  return withStatusLine(work);
}

/** Call it between measurements, so that none of them includes the drawing. */
export function showStep(step: string): void {
  drawStatus(printable(`${heading}: ${step}`));
}

export function note(text: string): void {
  eraseStatus();
  console.error(`Note: ${text}.`);
}
