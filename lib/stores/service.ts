// The worker thread of all stores. It passes each request of the engine to its bucket.

import { engine } from '../engine/engine.js';
import { type Serve, ServiceWorker } from '../engine/service.js';
import { Bucket, splitUrl } from './bucket.js';
import type { StoreOptions } from './settings.js';
import type { Service } from './store.js';

/** The kinds of store, by scheme. lib/plugins.ts and native/storage/service_store.h list them too. */
const services: Readonly<Record<string, () => Promise<{ default: Service }>>> = {
  s3: () => import('./s3.js'),
  gs: () => import('./gcs.js'),
  az: () => import('./azure.js'),
};

/** A Session is what one call has set for a scheme, and the buckets that were opened under it. */
interface Session {
  readonly settings: string;
  readonly options: StoreOptions;
  readonly service: Promise<{ default: Service }>;
  readonly buckets: Map<string, Bucket>;
}

const MAX_WORKERS = 8;
const BYTES_PER_WORKER = 128 * 2 ** 20;

/** `rank` counts the workers that led to this one. */
export default function start(rank = 0): Serve {
  // While much memory is lent to it, V8 collects garbage whenever this pool is refilled.
  Buffer.poolSize = 256 * 2 ** 10;
  const sessions = new Map<string, Session>();
  let carriedBytes = 0;
  let next: ServiceWorker | undefined;
  return async (request) => {
    const [settings, url] = request.texts;
    const { scheme, bucket: name } = splitUrl(url);
    let session = sessions.get(scheme);
    if (session?.settings !== settings) {
      const service = services[scheme]();
      session = { settings, options: JSON.parse(settings), service, buckets: new Map() };
      sessions.set(scheme, session);
    }
    const { options, buckets } = session;

    // One thread carries about 1 GB/s. A worker is slow to start and large, so the next comes only
    // once this one has had much to carry, and the user's thread need not be free for that.
    carriedBytes += request.inputSize + request.outputSize;
    if (!next && carriedBytes > BYTES_PER_WORKER) {
      carriedBytes = 0;
      if (rank + 1 < workerLimit(options))
        next = new ServiceWorker('stores', new URL('service.js', import.meta.url), rank + 1);
    }

    const { default: service } = await session.service;
    const bucket = buckets.get(name) ?? new Bucket(service, scheme, name, options);
    buckets.set(name, bucket);
    return bucket.answer(request);
  };
}

/**
 * The most workers to start. Each has its own pool, so `maxConnections` limits us to one worker.
 */
function workerLimit({ maxConnections }: StoreOptions): number {
  if (maxConnections !== undefined) return 1;
  return Math.min(Math.floor(engine().status().settings.threads / 2), MAX_WORKERS);
}
