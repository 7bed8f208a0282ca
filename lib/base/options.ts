// Checks of arguments and options, and the limits that input is held to.

import { CheckpointError, invalidArgument } from './error.js';
import { describe } from './text.js';

/** What an option accepts: the words for an error message, and the test. */
export type Rule = readonly [expected: string, accepts: (value: unknown) => boolean];

export const aBoolean: Rule = ['true or false', (value) => typeof value === 'boolean'];
export const aFunction: Rule = ['a function', (value) => typeof value === 'function'];
export const aSignal: Rule = ['an AbortSignal', (value) => value instanceof AbortSignal];
export const aName: Rule = [
  'a string that is not empty',
  (value) => typeof value === 'string' && value !== '',
];
export const aPath: Rule = [
  'a path',
  (value) => typeof value === 'string' && value !== '' && !value.includes('\0'),
];
export const anything: Rule = ['anything', () => true];

/** An object with keys, of any realm; not an array, a Map or the like. */
export function isRecord(value: unknown): value is object {
  return Object.prototype.toString.call(value) === '[object Object]';
}

export function isIntegerIn(
  value: unknown,
  least: number,
  most = Number.MAX_SAFE_INTEGER,
): value is number {
  return Number.isInteger(value) && (value as number) >= least && (value as number) <= most;
}

export function anInteger(least: number, most?: number): Rule {
  return [
    most === undefined ? `an integer of at least ${least}` : `an integer from ${least} to ${most}`,
    (value) => isIntegerIn(value, least, most),
  ];
}

export function oneOf(...choices: readonly string[]): Rule {
  return [
    `one of ${choices.map((choice) => `'${choice}'`).join(', ')}`,
    (value) => choices.includes(value as string),
  ];
}

export function checkArgument(name: string, value: unknown, [expected, accepts]: Rule): void {
  if (accepts(value)) return;
  const entry = findRefusedEntry(value, accepts);
  if (entry === undefined) throw invalidArgument(name, expected, value);
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    `${name} must be ${expected}, but has ${describe(entry[0])}, which is ${describe(entry[1])}`,
  );
}

/** The entry to blame, if a rule takes objects or Maps and refuses this one. */
function findRefusedEntry(value: unknown, accepts: Rule[1]): [unknown, unknown] | undefined {
  if (value instanceof Map)
    return accepts(new Map()) ? [...value].find((entry) => !accepts(new Map([entry]))) : undefined;
  if (!isRecord(value) || !accepts({})) return undefined;
  return Object.entries(value).find(([key, item]) => !accepts({ [key]: item }));
}

/** Refuses unknown and ill-typed options. An option that is `undefined` counts as not given, which only the `required` ones refuse. */
export function checkOptions<T extends object>(
  functionName: string,
  options: T,
  rules: { readonly [Name in keyof T]-?: Rule },
  required: readonly (keyof T & string)[] = [],
): void {
  if (!isRecord(options)) {
    throw invalidArgument(`The options of ${functionName}`, 'an object', options);
  }
  const check = (name: keyof T & string, value: unknown): void =>
    checkArgument(`The option ${name} of ${functionName}`, value, rules[name]);
  for (const [name, value] of Object.entries(options)) {
    if (!Object.hasOwn(rules, name)) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `${functionName} has no option ${JSON.stringify(name)}; its options are ${Object.keys(rules).join(', ')}`,
      );
    }
    if (value !== undefined) check(name as keyof T & string, value);
  }
  for (const name of required) check(name, options[name]);
}

/** The limits that docs/durability.md states, but for those that the addon exports. Saving and reading enforce the same ones. */
export const limits = {
  /** Containers around a leaf. */
  depth: 256,
  /** Leaves and containers together. */
  nodes: 4_000_000,
  rank: 32,

  /** A text that spells out the whole path of every leaf, as Orbax's files do. */
  orbaxTreeBytes: 2 * 2 ** 30,
  /** The `metadata` option, as JSON. */
  metadataBytes: 16 * 2 ** 20,
} as const;
