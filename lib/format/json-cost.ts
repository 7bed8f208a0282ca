// What JSON.parse would build, counted before it builds anything.

import { limits } from '../base/options.js';
import { tooManyNodes } from '../tree/table.js';
import { Budget } from './budget.js';
import { tooDeep } from './stored-tree.js';

/** Costs in a budget's objects. Every value takes a slot, and a number may take a box as well. */
const COST = {
  value: 1 / 4,
  container: 1 / 2,
  emptyObject: 1 / 2,
  string: 1 / 4,
  key: 1 / 16,
  newKey: 3 / 2,
  indexKey: 4,
};
/** Python's bare words and long integers are parsed by way of strings. */
const WORD_COST = 2;
const [SAFE_DIGITS, QUICK_DIGITS] = [15, 4300];

/** Leaves room for files that take several levels for each level of a tree. */
const MAX_DEPTH = 4 * limits.depth;

/** Objects with the same keys in the same order share them, unless they have more than this. */
const MAX_SHARED_KEYS = 64;

const [QUOTE, BACKSLASH, COMMA, COLON, SPACE] = Buffer.from('"\\,: ');
const [BRACKET, BRACE, END_BRACKET, END_BRACE] = Buffer.from('[{]}');
const [NAN, INFINITY, ZERO, NINE, POINT] = Buffer.from('NI09.');

/** The place of the quote that ends a string, or the end of the text. */
export function endOfString(text: string, start: number): number {
  const quote = text.indexOf('"', start);
  if (quote === -1) return text.length;
  if (text.charCodeAt(quote - 1) !== BACKSLASH) return quote;
  let end = start;
  while (end < text.length && text.charCodeAt(end) !== QUOTE)
    end += text.charCodeAt(end) === BACKSLASH ? 2 : 1;
  return end;
}

/**
 * Charges for the structure of JSON, but not for its text. `perName` is what the caller will make of
 * each key that is not a repeated field. Returns how many keys the outermost object has.
 */
export function spendOnJson(text: string, budget: Budget, perName = 0): number {
  // By depth: the keys of the latest object, and the place of the open container's current member.
  const keysAt: string[][] = [[]];
  const places = [0];
  let [depth, start, end, keyCount, previous] = [0, 0, 0, 0, 0];
  for (let i = 0; i < text.length; i++) {
    const code = text.charCodeAt(i);
    if (code <= SPACE) continue;
    if (code === QUOTE) {
      start = i + 1;
      end = i = endOfString(text, start);
      if (text.charCodeAt(end + 1) !== COLON) budget.spend(COST.string);
    } else if (code === COMMA) {
      if (++places[depth] === limits.nodes) throw tooManyNodes();
      budget.spend(COST.value);
    } else if (code === BRACKET || code === BRACE) {
      if (++depth > MAX_DEPTH) throw tooDeep();
      keysAt[depth] ??= [];
      places[depth] = 0;
      budget.spend(COST.value + COST.container);
    } else if (code === END_BRACKET || code === END_BRACE) {
      // V8 gives an object without keys room for some.
      if (code === END_BRACE && previous === BRACE) budget.spend(COST.emptyObject);
      depth = Math.max(depth - 1, 0);
    } else if (code === NAN || code === INFINITY) {
      budget.spend(WORD_COST);
    } else if (code >= ZERO && code <= NINE) {
      const first = i;
      while (text.charCodeAt(i + 1) >= ZERO && text.charCodeAt(i + 1) <= NINE) i++;
      if (i - first >= SAFE_DIGITS && text.charCodeAt(first - 1) !== POINT)
        budget.spend(i - first < QUICK_DIGITS ? WORD_COST : 2 * (i - first));
    } else if (code === COLON) {
      const [key, keys, place] = [text.slice(start, end), keysAt[depth], places[depth]];
      if (depth === 1) keyCount++;
      if (keys[place] === key) {
        budget.spend(COST.key);
        continue;
      }
      // An index as a key gives its object an array of up to some dozens of slots.
      const mayBeIndex = place < MAX_SHARED_KEYS && /^[\d\\]/.test(key);
      budget.spend(perName + (mayBeIndex ? COST.indexKey : COST.newKey));
      budget.spendKey(key);
      if (place < keys.length) keys.length = place;
      if (place === keys.length && place < MAX_SHARED_KEYS && !mayBeIndex) keys.push(key);
    }
    previous = code;
  }
  return keyCount;
}

/**
 * Returns JSON that is parsed on its own, and throws `LIMIT` if its structure is past a budget of its
 * own. The caller has bounded its length.
 */
export function withinBudget(text: string, budget = new Budget()): string {
  budget.allowFor({ name: '', size: text.length });
  spendOnJson(text, budget);
  return text;
}
