// Text for messages and terminals: values, sizes, lists, tables, and addresses without their secrets.

import { inspect, stripVTControlCharacters } from 'node:util';

/** One UTF-16 code unit as JSON and JavaScript escape it. */
export const escapeUnit = (character: string): string =>
  `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`;

/** Makes text safe for one line of a terminal: escapes what could break it, move the cursor or reorder it. */
export function printable(text: string): string {
  return text.replace(/[\p{Cc}\p{Cs}\u2028-\u202e\u2066-\u2069]/gu, (character) =>
    character === '\n' ? '\\n' : escapeUnit(character),
  );
}

/** The lines of a text whose line breaks are all ours, such as an error's message. */
export const linesOf = (text: string): string[] => text.split('\n');

/** Makes several lines printable, and joins them. Text within one cannot begin another. */
export const printableLines = (lines: string | readonly string[]): string =>
  [lines].flat().map(printable).join('\n');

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

/** Where a URL begins, also one that `path.join` has left with a single slash. */
const SCHEME = /([a-z][a-z\d]{1,9}):[/\\]+/i;

/**
 * A location as messages and reports show it: without the user, the password, the query and the
 * fragment of a URL. Of a malformed URL that may hold any of these, only the scheme is left.
 */
export function redactLocation(location: string | URL): string {
  const text = String(location);
  const match = SCHEME.exec(text);
  // A URL without its scheme passes for a local path.
  if (!match) {
    return text
      .replace(/(?<=^|\/)[^/:@]+:[^/@]+@(?=[^/]+\/)/, '')
      .replace(/(?<=^|\/)([^/?]*)\?[\w.%~-]+=[^/]*$/, '$1');
  }
  const [opening, scheme] = match;
  const start = text.slice(0, match.index + opening.length);
  const rest = text.slice(start.length);
  if (rest.includes('@') && !URL.canParse(`${scheme}://${rest}`)) return `${start}...`;
  // A key in a store may have a "#" in it.
  const [place] = rest.split(/^https?$/i.test(scheme) ? /[?#]/ : '?', 1);
  // In a URL of the Hub, what looks like a user may be a repository that lacks its owner.
  return start + place.replace(/^[^/]*@/, /^hf$/i.test(scheme) ? '...@' : '');
}

/** A text for the user, with each location in it redacted, and without bearer tokens. */
export function redact(text: string): string {
  if (!/[@?#]|Bearer/i.test(text)) return text;
  return text
    .replace(/(Authorization:?\s*Bearer)\s+[\w.~+/=-]+/gi, '$1 ...')
    .replace(/\S+/g, (word) => {
      if (!/[/\\]/.test(word)) return word;
      const shown = redactLocation(word);
      // The punctuation after a query belongs to the sentence.
      const [punctuation = ''] = /[:;,.'")]{1,3}$/.exec(word) ?? [];
      return shown.endsWith(punctuation) ? shown : shown + punctuation;
    });
}

/** A server's words without the secrets of the request, which it may repeat. */
export const withoutSecrets = (text: string, secrets: Iterable<string | undefined>): string =>
  [...secrets].reduce<string>(
    (rest, secret) => (secret ? rest.replaceAll(secret, '[secret]') : rest),
    text,
  );

/** The widest that a column gets. A longer cell sticks out, and does not widen the column. */
const WIDEST_COLUMN = 72;

const widthOf = (cell: string): number =>
  (cell.includes('\x1b') ? stripVTControlCharacters(cell) : cell).length;

/** Lines up cells in columns: the first `leftColumns` on the left, the others on the right. */
export function formatTable(rows: readonly (readonly string[])[], leftColumns = 1): string {
  const widths: number[] = [];
  for (const row of rows) {
    for (const [i, cell] of row.entries()) {
      // Nothing has to line up after the last cell of a row.
      const counts = i >= leftColumns || i < row.length - 1;
      const width = counts && widthOf(cell) <= WIDEST_COLUMN ? widthOf(cell) : 0;
      widths[i] = Math.max(widths[i] ?? 0, width);
    }
  }
  const pad = (cell: string, i: number): string => {
    const padding = ' '.repeat(Math.max(widths[i] - widthOf(cell), 0));
    return i < leftColumns ? cell + padding : padding + cell;
  };
  return rows.map((row) => row.map(pad).join('  ').trimEnd()).join('\n');
}

let collator: Intl.Collator | undefined;

/** `step-9` comes before `step-10`. Making a collator takes milliseconds, so an import does not. */
export function inNaturalOrder(a: string, b: string): number {
  collator ??= new Intl.Collator('en', { numeric: true });
  return collator.compare(a, b);
}

/** Lists names for a message: the last 20, and how many others there are. */
export function listNames(names: readonly string[]): string {
  const sorted = names.toSorted(inNaturalOrder);
  return sorted.length > 20
    ? `${sorted.length - 20} earlier ones, and ${sorted.slice(-20).join(', ')}`
    : sorted.join(', ');
}
