import { styleText } from 'node:util';
import { formatBytes, linesOf, printableLines } from '../base/text.js';
import type { Progress } from '../engine/operation.js';
import { drawStatus, hasStatusLine, withStatusLine } from './status-line.js';

type Style = 'bold' | 'dim' | 'red' | 'green' | 'yellow';

// hasColors() knows NO_COLOR and TERM=dumb.
const hasColors = process.stdout.isTTY && process.stdout.hasColors();

export function paint(style: Style, text: string): string {
  return hasColors && text !== '' ? styleText(style, text) : text;
}

/** Groups the digits by threes. `toLocaleString` would take 5 ms to load its tables. */
export const formatCount = (count = 0): string => String(count).replace(/\B(?=(\d{3})+$)/g, ',');

export function plural(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? '' : 's'}`;
}

export function formatNumber(value: number | bigint): string {
  if (typeof value === 'bigint' || Number.isSafeInteger(value)) return String(value);
  const rounded = Number(value.toPrecision(4));
  const isExtreme = Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e6;
  return isExtreme ? rounded.toExponential() : String(rounded);
}

/** Formats a date in local time, to the second. */
export function formatTime(time: Date): string {
  const local = new Date(time.getTime() - 60_000 * time.getTimezoneOffset());
  return Number.isNaN(local.getTime()) ? '?' : local.toISOString().slice(0, 19).replace('T', ' ');
}

/** What JSON has no words for, such as NaN and bigints, becomes a string and not `null`. */
export function printJson(report: object): void {
  const spell = (_: string, value: unknown): unknown => {
    if (typeof value === 'bigint' || (typeof value === 'number' && !Number.isFinite(value)))
      return String(value);
    return value instanceof Map || value instanceof Set ? [...value] : value;
  };
  console.log(printableLines(linesOf(JSON.stringify(report, spell, 2))));
}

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
export function withProgress<T>(
  label: string,
  work: (onProgress: (progress: Progress) => void) => Promise<T>,
): Promise<T> {
  if (!hasStatusLine()) return work(() => {});
  const startedAt = performance.now();
  let drawnAt = 0;
  return withStatusLine(() =>
    work((progress) => {
      const now = performance.now();
      if (now - startedAt < QUIET_MS || now - drawnAt < REDRAW_MS) return;
      drawnAt = now;
      drawStatus(drawBar(label, progress, now - startedAt));
    }),
  );
}
