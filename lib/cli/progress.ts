import { formatBytes } from '../base/text.js';
import type { Progress } from '../engine/operation.js';

/** Work that ends sooner shows no bar. */
const QUIET_MS = 300;
const REDRAW_MS = 100;
const BAR_WIDTH = 24;

function drawBar(label: string, { bytes, totalBytes }: Progress, elapsedMs: number): string {
  const share = totalBytes > 0 ? Math.min(bytes / totalBytes, 1) : 0;
  const bar = '#'.repeat(Math.round(share * BAR_WIDTH)).padEnd(BAR_WIDTH, '-');
  const rate = formatBytes(Math.round((1000 * bytes) / elapsedMs));
  return `${label} [${bar}] ${Math.floor(100 * share)}% of ${formatBytes(totalBytes)}, ${rate}/s`;
}

/** Shows how far `work` has got on standard error, if that is a terminal, and leaves no trace. */
export async function withProgress<T>(
  label: string,
  work: (onProgress: (progress: Progress) => void) => Promise<T>,
): Promise<T> {
  const { stderr } = process;
  if (!stderr.isTTY || process.env.TERM === 'dumb') return work(() => {});
  const startedAt = performance.now();
  let drawnAt: number | undefined;
  const erase = (): void => {
    if (drawnAt !== undefined) stderr.write('\r\x1b[K');
  };
  process.on('exit', erase);
  try {
    return await work((progress) => {
      const now = performance.now();
      if (now - startedAt < QUIET_MS || now - (drawnAt ?? 0) < REDRAW_MS) return;
      drawnAt = now;
      // A line that wraps cannot be drawn over.
      const line = drawBar(label, progress, now - startedAt).slice(0, (stderr.columns || 80) - 1);
      stderr.write(`\r${line}\x1b[K`);
    });
  } finally {
    process.off('exit', erase);
    erase();
  }
}
