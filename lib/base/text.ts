import { inspect } from 'node:util';
import { redact, redactLocation } from './redact.js';

/** Escapes what could move a terminal's cursor or reorder its text. Line breaks stay. */
export function printable(text: string): string {
  return text.replace(
    /(?!\n)[\p{Cc}\p{Cs}\u2028-\u202e\u2066-\u2069]/gu,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

/** A short description of a value that a caller passed. */
export function describe(value: unknown): string {
  if (typeof value === 'function') return 'a function';
  if (
    typeof value === 'object' &&
    value !== null &&
    Object.getPrototypeOf(value) !== Array.prototype
  ) {
    return `an instance of ${Object.getPrototypeOf(value)?.constructor?.name || 'Object'}`;
  }
  // A URL that is cut short can no longer be told from its password.
  const redacted = (item: unknown): unknown =>
    typeof item === 'string' ? redact(item.includes('/') ? redactLocation(item) : item) : item;
  return inspect(Array.isArray(value) ? value.map(redacted) : redacted(value), {
    depth: 0,
    maxArrayLength: 8,
    maxStringLength: 60,
    breakLength: Infinity,
  });
}

/** A byte count in decimal units, such as `1.49 GB`. */
export function formatBytes(bytes: number): string {
  const units = ['B', 'kB', 'MB', 'GB', 'TB', 'PB'];
  let power = 0;
  while (power < units.length - 1 && Math.abs(bytes) >= 999.5 * 1000 ** power) power++;
  return `${power === 0 ? bytes : (bytes / 1000 ** power).toPrecision(3)} ${units[power]}`;
}
