import { configureS3 } from 'tensorkeep';
import { afterAll, afterEach, beforeAll } from 'vitest';
import { environmentFor, startMinio } from './minio.js';
import { startProxy } from './proxy.js';

/** MinIO for the tests of one file. It is usable once they run. */
export function useMinio() {
  const minio = {};
  beforeAll(async () => void Object.assign(minio, await startMinio()));
  afterEach(() => configureS3());
  afterAll(() => minio.stop?.());
  return minio;
}

/** Sends this process's requests through a faulty proxy until the test ends. */
export async function behindProxy(minio, options = {}) {
  const proxy = await startProxy(minio.endpoint);
  configureS3({ endpoint: proxy.endpoint, ...options });
  return Object.assign(proxy, { env: environmentFor(proxy.endpoint) });
}

export const isMarker = ({ method, url }) =>
  method === 'PUT' && /(checkpoint|\/\d+)\/commit_success\.txt/.test(url);
export const isPart = ({ url }) => url.includes('partNumber=');

/** The files of a checkpoint, with its random names made alike. */
export const shapeOf = (names) => names.map((name) => name.replace(/[0-9a-f]{16}/, 'X'));

/** How many objects a checkpoint with one data file has. */
export const FILES = 8;
