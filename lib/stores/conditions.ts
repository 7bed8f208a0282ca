// Commits and locks rest on conditional writes, which stores spell differently, and some accept
// without honouring. So each bucket is probed before anything depends on it.

import { randomBytes } from 'node:crypto';
import type { CheckpointError } from '../base/error.js';
import { isUnsupported } from './errors.js';
import { lookUp } from './reads.js';
import {
  type Body,
  type Call,
  callAt,
  directoryOf,
  type Store,
  type WriteResult,
} from './store.js';

/** How a condition has to spell an ETag, or what the store does with conditions if they do not work. */
type Support = ((etag: string) => string) | 'ignores' | 'refuses';

/** The probe's two contents. They differ, so that the first one's ETag is stale after the second. */
const FIRST: Body = { bytes: Buffer.from('probe'), crc32c: 'VUeiOA==' };
const SECOND: Body = { bytes: Buffer.from('Probe'), crc32c: 'Tu8Xbw==' };

/** A store may honour conditions on the one and not on the other, as on CompleteMultipartUpload. */
type Kind = 'writes' | 'copies';

/** Conditions decides how the writes to one bucket are made to depend on what is there. */
export class Conditions {
  readonly #store: Store;
  readonly #bucket: string;
  readonly #refusal: ((what: string) => CheckpointError) | undefined;
  readonly #support: Partial<Record<Kind, Promise<Support>>> = {};

  /** `refusal` makes the error for a store whose conditions do not work. A single writer needs none. */
  constructor(store: Store, bucket: string, refusal?: (what: string) => CheckpointError) {
    this.#store = store;
    this.#bucket = bucket;
    this.#refusal = refusal;
  }

  /**
   * The condition to send for an ETag, where '' stands for no object and undefined for no condition.
   * Gives undefined where the condition is known to be unmet.
   */
  async for(
    call: Call,
    etag: string | undefined,
    kind: Kind = 'writes',
  ): Promise<{ ifEtag?: string } | undefined> {
    if (etag === undefined) return {};
    this.#support[kind] ??= this.#probe(call, kind).catch((error) => {
      this.#support[kind] = undefined;
      throw error;
    });
    const support = await this.#support[kind];
    if (typeof support === 'function') return { ifEtag: etag && support(etag) };
    if (this.#refusal) throw this.#refusal(`${support} conditional ${kind}`);
    // With nobody to come in between, looking first is as good.
    return ((await lookUp(this.#store, call))?.etag ?? '') === etag ? {} : undefined;
  }

  /** Works on objects of its own. For writes it takes five requests, in four round trips. */
  async #probe(near: Call, kind: Kind): Promise<Support> {
    const store = this.#store;
    const [call, original] = [scratchNear(near), scratchNear(near)];
    const source = { bucket: this.#bucket, key: original.key, size: SECOND.bytes.length };
    const { etag = '' } = await store.put(call, FIRST, { writer: '' });
    try {
      if (kind === 'copies') await store.put(original, SECOND, { writer: '' });
      return await findSupport(store, call, etag, (ifEtag) =>
        kind === 'copies'
          ? store.copy(call, source, { writer: '', ifEtag })
          : store.put(call, SECOND, { writer: '', ifEtag }),
      );
    } finally {
      const made = kind === 'copies' ? [call, original] : [call];
      await Promise.allSettled(made.map((each) => store.delete(each))); // Or else a sweep does.
    }
  }
}

/** A new key beside the write, since access may end there. It is named as a lock, which sweeps remove. */
const scratchNear = (call: Call): Call =>
  callAt(call, `${directoryOf(call.key)}.tensorkeep-${randomBytes(8).toString('hex')}.lock`);

/** Replaces an object that has `etag`: once on a condition that is met, then on two that are not. */
async function findSupport(
  store: Store,
  call: Call,
  etag: string,
  replace: (ifEtag: string) => Promise<WriteResult>,
): Promise<Support> {
  const write = (ifEtag: string): Promise<WriteResult | undefined> =>
    replace(ifEtag).catch((error) => (isUnsupported(error) ? undefined : Promise.reject(error)));
  for (const spell of store.etagSpellings ?? [(same: string) => same]) {
    const met = await write(spell(etag));
    if (!met?.isWritten && !(met?.wasRepeated && (await lookUp(store, call))?.etag !== etag))
      continue;
    const unmet = await Promise.all([write(spell(etag)), write('')]);
    if (unmet.some((result) => result?.isWritten)) return 'ignores';
    return unmet.includes(undefined) ? 'refuses' : spell;
  }
  return 'refuses';
}
