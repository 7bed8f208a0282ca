import { styleText } from 'node:util';
import { printable } from '../base/text.js';

type Style = 'bold' | 'dim' | 'red' | 'green' | 'yellow';

// hasColors() knows NO_COLOR and TERM=dumb.
const hasColors = process.stdout.isTTY && process.stdout.hasColors();

export function paint(style: Style, text: string): string {
  return hasColors && text !== '' ? styleText(style, text) : text;
}

/** Text from a checkpoint or a file name, made safe for one line of a terminal. */
export function oneLine(text: string): string {
  return printable(text).replaceAll('\n', '\\n');
}

export function plural(count: number, noun: string): string {
  return `${count.toLocaleString('en-US')} ${noun}${count === 1 ? '' : 's'}`;
}

export function formatNumber(value: number | bigint): string {
  if (typeof value === 'bigint' || Number.isSafeInteger(value)) return String(value);
  const rounded = Number(value.toPrecision(4));
  const isExtreme = Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e6;
  return isExtreme ? rounded.toExponential() : String(rounded);
}

/** In local time, to the second. */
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
  console.log(printable(JSON.stringify(report, spell, 2)));
}
