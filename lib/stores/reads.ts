// Lookups and ranged reads, which go alike on every store.

import { TransientError } from '../transport/failures.js';
import { extentOf } from '../transport/reply.js';
import { ifRefused, SettingsError } from './errors.js';
import type { Call, ObjectInfo, Store } from './store.js';

/** A Range is a part of an object, with the memory that it goes to. */
interface Range {
  readonly offset: number;
  readonly into: Uint8Array;
}

export function lookUp(store: Store, { key, retry }: Call): Promise<ObjectInfo | undefined> {
  return retry((attempt) => store.head(attempt, key));
}

/** Fills a range, or as much of it as the object holds. */
export function readRange(
  store: Store,
  { key, retry }: Call,
  { offset, into }: Range,
): Promise<ObjectInfo | undefined> {
  return retry(async (attempt) => {
    const reply = await store
      .get(attempt, key, `bytes=${offset}-${offset + into.length - 1}`)
      .catch(ifRefused([416], 'past the end' as const));
    if (reply === undefined) return undefined;
    if (reply === 'past the end') {
      const object = await store.head(attempt, key);
      if (object && object.size > offset) throw new TransientError('the object keeps changing');
      return object;
    }
    const { start, size } = extentOf(reply);
    if (start !== offset) throw new SettingsError('UNSUPPORTED', 'the store ignores ranges');
    if (size === undefined)
      throw new SettingsError('UNSUPPORTED', "the store does not give the object's size");
    const wanted = into.subarray(0, size - offset);
    if ((await reply.readInto(wanted)) < wanted.length)
      throw new TransientError('the answer was cut short');
    return store.describe(reply, key, size);
  });
}
