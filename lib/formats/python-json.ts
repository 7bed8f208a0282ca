import { types } from 'node:util';
import { CheckpointError } from '../base/error.js';
import { limits } from '../base/limits.js';
import { describe } from '../base/text.js';
import { tooManyNodes } from '../tree/container.js';
import { builtInKindOf } from '../tree/kinds.js';
import { formatPath, type Primitive } from '../tree/node.js';

/** JSON as Python has it: NaN and the infinities are bare words, and an integer has any length. */

const UNUSUAL = String.raw`NaN|-?Infinity|(?<![\d.eE+-])-?[1-9]\d{15,}(?![\d.eE])`;
const hasUnusual = new RegExp(UNUSUAL);
const stringOrUnusual = new RegExp(String.raw`"[^"\\]*(?:\\.[^"\\]*)*"?|(${UNUSUAL})`, 'gs');

/** An integer that no number holds exactly becomes a bigint. Throws a SyntaxError. */
export function parsePythonJson(text: string): unknown {
  if (!hasUnusual.test(text)) return JSON.parse(text);
  const mark = `\0${Math.random()}:`;
  const quoted = text.replace(stringOrUnusual, (token, bare) =>
    bare ? JSON.stringify(mark + bare) : token,
  );
  const revive = (_: string, value: unknown): unknown => {
    if (typeof value !== 'string' || !value.startsWith(mark)) return value;
    const bare = value.slice(mark.length);
    return /\d/.test(bare) && !Number.isSafeInteger(Number(bare)) ? BigInt(bare) : Number(bare);
  };
  try {
    return JSON.parse(quoted, revive);
  } catch (error) {
    // For an error whose position is one in the text as it was given.
    JSON.parse(
      text.replace(stringOrUnusual, (token, bare) => (bare ? '0'.padEnd(bare.length) : token)),
    );
    throw error;
  }
}

/** So that it reads back as the same number, and a float that looks whole is not taken for a bigint. */
export function spellNumber(value: number | bigint): string {
  if (typeof value === 'bigint') return String(value);
  if (Object.is(value, -0)) return '-0.0';
  return Number.isInteger(value) && !Number.isSafeInteger(value)
    ? value.toExponential()
    : String(value);
}

/** Python reads a file in its locale's encoding, so all but ASCII is escaped. */
export function spellString(text: string): string {
  return JSON.stringify(text).replace(
    /[\x7f-\uffff]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

/** Refuses whatever would not come back as it is, and says where. `context` begins that error. */
export function stringifyPythonJson(root: unknown, context: string): string {
  const path: Primitive[] = [];
  let nodes = 0;
  const spellAt = (key: Primitive, value: unknown): string => {
    if (path.push(key) > limits.depth) {
      throw new CheckpointError(
        'LIMIT',
        `${context}: it contains itself, or is more than ${limits.depth} levels deep`,
      );
    }
    const text = spell(value);
    path.pop();
    return text;
  };
  const spell = (value: unknown): string => {
    if (++nodes > limits.nodes) throw tooManyNodes();
    if (typeof value === 'number' || typeof value === 'bigint') return spellNumber(value);
    if (typeof value === 'string') return spellString(value);
    if (typeof value === 'boolean' || value === null) return String(value);
    const kind = typeof value === 'object' && builtInKindOf(Object.getPrototypeOf(value));
    if (kind === 'Array')
      return `[${Array.from(value as unknown[], (item, i) => spellAt(i, item))}]`;
    if (kind === 'Object' || kind === 'BareObject') {
      const members = Object.entries(value as object);
      return `{${members.map(([key, item]) => `${spellString(key)}:${spellAt(key, item)}`)}}`;
    }
    const remedy = types.isMap(value) ? 'use Object.fromEntries()' : 'put that in items';
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${context} at ${formatPath(path)}: JSON cannot hold ${describe(value)}; ${remedy}`,
    );
  };
  return spell(root);
}
