import { isMap } from 'node:util/types';
import { CheckpointError } from '../base/error.js';
import { limits } from '../base/options.js';
import { describe, escapeUnit } from '../base/text.js';
import { builtInKindOf } from '../tree/leaves.js';
import { formatPath, type Primitive, tooManyNodes } from '../tree/table.js';
import { Budget } from './budget.js';
import { TextParts } from './json.js';
import { endOfString, withinBudget } from './json-cost.js';
import { type PythonTypes, typesAt, typesOf } from './python-view.js';

/** JSON as Python has it: NaN and the infinities are bare words, and an integer has any length. */

const UNUSUAL = String.raw`NaN|-?Infinity|(?<![\d.eE+-])-?[1-9]\d{15,}(?![\d.eE])`;
/** Matches wherever that does. With the digits written out, V8 skips through a text four times as fast. */
const mayHaveUnusual = new RegExp(`NaN|Infinity|${'\\d'.repeat(16)}`);

/** Replaces what matches outside of strings. A pattern for a string would overflow the stack on a long one. */
function replaceBare(text: string, pattern: string, replace: (token: string) => string): string {
  const tokens = new RegExp(`"|${pattern}`, 'g');
  let [result, copied] = ['', 0];
  const parts: string[] = []; // Joined in batches, since each link of a rope is an object.
  for (let match = tokens.exec(text); match; match = tokens.exec(text)) {
    const end = tokens.lastIndex;
    if (match[0] === '"') {
      tokens.lastIndex = endOfString(text, end) + 1;
    } else {
      if (parts.push(text.slice(copied, match.index), replace(match[0])) >= 4096)
        result += parts.splice(0).join('');
      copied = end;
    }
  }
  return result + parts.join('') + text.slice(copied);
}

/** An integer that no number holds exactly becomes a bigint. Throws a SyntaxError. The caller pays for the text. */
export function parsePythonJson(text: string): unknown {
  if (!mayHaveUnusual.test(text)) return JSON.parse(text);
  const mark = `\0${Math.random()}:`;
  const quoted = replaceBare(text, UNUSUAL, (bare) => JSON.stringify(mark + bare));
  if (quoted.length === text.length) return JSON.parse(text);
  const revive = (_: string, value: unknown): unknown => {
    if (typeof value !== 'string' || !value.startsWith(mark)) return value;
    const bare = value.slice(mark.length);
    return /\d/.test(bare) && !Number.isSafeInteger(Number(bare)) ? BigInt(bare) : Number(bare);
  };
  try {
    return JSON.parse(quoted, revive);
  } catch (error) {
    // For an error whose position is one in the text as it was given.
    JSON.parse(replaceBare(text, UNUSUAL, (bare) => '0'.padEnd(bare.length)));
    throw error;
  }
}

/** The places of the floats in a text that {@link parsePythonJson} takes. */
export function typesOfJson(text: string): PythonTypes {
  const marked = replaceBare(
    withinBudget(text),
    String.raw`NaN|-?Infinity|-?\d[\d.eE+-]*`,
    (number) => (/^-?\d+$/.test(number) ? '0' : '1'),
  );
  return typesOf(JSON.parse(marked), (leaf) => (leaf === 1 ? 'float' : undefined));
}

/** The text reads back as the same number, and a float that looks whole is not taken for a bigint. */
function spellNumber(value: number | bigint, type: PythonTypes): string {
  if (typeof value === 'bigint' || !Number.isInteger(value)) return String(value);
  if (Object.is(value, -0)) return '-0.0';
  if (!Number.isSafeInteger(value)) return value.toExponential();
  return type === 'float' ? `${value}.0` : String(value);
}

/** Python reads a file in its locale's encoding, so all but ASCII is escaped. */
const escapeNonAscii = (json: string): string => json.replace(/[\x7f-\uffff]/g, escapeUnit);

export interface JsonOptions {
  /** What the value is, such as "the item config". */
  readonly subject: string;
  /** The size that its reader takes. */
  readonly maxBytes: number;
  readonly types?: PythonTypes;
  /** How many containers a reader puts around the value. */
  readonly depth?: number;
}

/** Refuses whatever would not come back as it is, and says where. Also counts leaves and containers. */
export function encodePythonJson(
  root: unknown,
  { subject, maxBytes, types, depth = 0 }: JsonOptions,
): { parts: Buffer[]; nodes: number } {
  const text = new TextParts(`As JSON, ${subject}`, maxBytes);
  const path: Primitive[] = [];
  let nodes = 0;
  const addChild = (key: string | number, value: unknown, types: PythonTypes): void => {
    path.push(key);
    add(value, typesAt(types, key));
    path.pop();
  };
  const add = (value: unknown, types: PythonTypes): void => {
    if (++nodes > limits.nodes) throw tooManyNodes();
    if (typeof value === 'number' || typeof value === 'bigint')
      return void text.add(spellNumber(value, types));
    if (typeof value === 'string') return void text.addString(value, escapeNonAscii);
    if (typeof value === 'boolean' || value === null) return void text.add(String(value));
    const kind = typeof value === 'object' && builtInKindOf(Object.getPrototypeOf(value));
    if (kind !== 'Array' && kind !== 'Object' && kind !== 'BareObject') {
      const remedy = isMap(value) ? 'use Object.fromEntries()' : 'put that in items';
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `Cannot save ${subject} at ${formatPath(path)}: JSON cannot hold ${describe(value)}; ${remedy}`,
      );
    }
    if (depth + path.length >= limits.depth) {
      throw new CheckpointError(
        'LIMIT',
        `Cannot save ${subject}: it contains itself, or is more than ${limits.depth} levels deep`,
      );
    }
    const members =
      kind === 'Array' ? (value as unknown[]).entries() : Object.entries(value as object);
    let separator = '';
    text.add(kind === 'Array' ? '[' : '{');
    for (const [key, child] of members) {
      text.add(separator);
      separator = ',';
      if (typeof key === 'string') {
        text.addString(key, escapeNonAscii);
        text.add(':');
      }
      addChild(key, child, types);
    }
    text.add(kind === 'Array' ? ']' : '}');
  };
  add(root, types);
  const parts = text.finish();
  try {
    const budget = new Budget();
    budget.spendText(withinBudget(Buffer.concat(parts).toString('latin1'), budget).length);
  } catch (error) {
    const { message } = error as Error;
    throw new CheckpointError(
      'LIMIT',
      `Cannot save ${subject}, which could not be read. ${message}`,
    );
  }
  return { parts, nodes };
}
