import { types } from 'node:util';
import { isRecord } from '../../base/options.js';

/** Rules by path, in order. An object puts keys such as `0` first, and a Map does not. */
export type ByPath<T> = Readonly<Record<string, T>> | ReadonlyMap<string, T>;

export const entriesOf = <T>(rules: ByPath<T>): [path: string, value: T][] =>
  types.isMap(rules) ? [...(rules as ReadonlyMap<string, T>)] : Object.entries(rules);

export const isByPath = (rules: unknown, accepts: (value: unknown) => boolean): boolean =>
  (isRecord(rules) || types.isMap(rules)) &&
  entriesOf(rules as ByPath<unknown>).every(
    ([path, value]) => typeof path === 'string' && accepts(value),
  );
