// The three kinds of store behind one face, for the tests that run on all of them.

import { spawn } from 'node:child_process';
import { createHmac } from 'node:crypto';
import { once } from 'node:events';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { configureAzure, configureGcs, configureS3 } from 'tensorkeep';
import { afterAll, beforeAll, beforeEach } from 'vitest';
import { startGcsImitation } from './gcs-imitation.js';
import { environmentFor, startMinio } from './minio.js';
import { startProxy } from './proxy.js';
import { freePort, peers } from './servers.js';

const BUCKET = 'checkpoints';

export const azure = { account: 'dummy', accountKey: btoa('dummy-account-key') };

const [se, sv] = ['2100-01-01T00:00:00Z', '2020-12-06'];

function sasOf(fields, lines) {
  const sig = createHmac('sha256', atob(azure.accountKey))
    .update(lines.join('\n'))
    .digest('base64');
  return new URLSearchParams({ sv, se, ...fields, sig }).toString();
}

const accountSas = () =>
  sasOf({ ss: 'b', srt: 'sco', sp: 'rwlc' }, [
    azure.account,
    'rwlc',
    'b',
    'sco',
    '',
    se,
    '',
    '',
    sv,
    '',
    '',
  ]);

/** A signature for the container, with the permissions `sp`. */
export function containerSas(sp = 'rwdl') {
  const resource = `/blob/${azure.account}/${BUCKET}`;
  return sasOf({ sr: 'c', sp }, [sp, '', se, resource, '', '', '', sv, 'c', ...Array(7).fill('')]);
}

async function ask(url, init) {
  const response = await fetch(url, init);
  const text = await response.text();
  if (!response.ok) throw new Error(`${response.status} from ${url}: ${text}`);
  return text;
}

async function startS3() {
  const { endpoint, stop, filesIn, write } = await startMinio();
  return {
    endpoint,
    stop,
    environmentFor,
    keysIn: (prefix) => filesIn(`s3://${BUCKET}/${prefix}`),
    put: (key, bytes) => write(`s3://${BUCKET}/${key}`, bytes),
  };
}

/** TEST_GCS_ENDPOINT names an emulator to use in place of the imitation. It must have the bucket. */
async function startGcs() {
  const given = process.env.TEST_GCS_ENDPOINT;
  const { endpoint, stop } = given ? { endpoint: given } : await startGcsImitation(BUCKET);
  const objects = `storage/v1/b/${BUCKET}/o`;
  return {
    endpoint,
    stop,
    environmentFor: (origin) => ({ STORAGE_EMULATOR_HOST: origin }),
    async keysIn(prefix) {
      const keys = [];
      for (let pageToken = ''; pageToken !== undefined; ) {
        const query = `prefix=${encodeURIComponent(`${prefix}/`)}&pageToken=${encodeURIComponent(pageToken)}`;
        const page = JSON.parse(await ask(`${endpoint}/${objects}?${query}`));
        keys.push(...(page.items ?? []).map(({ name }) => name.slice(prefix.length + 1)));
        pageToken = page.nextPageToken || undefined;
      }
      return keys;
    },
    put(name, bytes, properties = {}) {
      const start = '--edge\r\ncontent-type: application/json\r\n\r\n';
      const json = JSON.stringify({ name, ...properties });
      return ask(`${endpoint}/upload/${objects}?uploadType=multipart`, {
        method: 'POST',
        headers: { 'content-type': 'multipart/related; boundary=edge' },
        body: new Blob([start, json, '\r\n', start, bytes, '\r\n--edge--\r\n']),
      });
    },
  };
}

/** Fails if test/store/setup has not installed Azurite. */
async function startAzurite() {
  const [home, port] = [join(peers, 'azurite'), await freePort()];
  const args = [
    join(home, 'node_modules/azurite/dist/src/blob/main.js'),
    ...['--blobHost', '127.0.0.1', '--blobPort', `${port}`, '--blobKeepAliveTimeout', '600'],
    ...['--inMemoryPersistence', '--disableTelemetry', '--silent'],
  ];
  const env = { AZURITE_ACCOUNTS: `${azure.account}:${azure.accountKey}` };
  const server = spawn(join(home, 'bin/node'), args, { stdio: 'ignore', env });
  await once(server, 'spawn');
  const stop = () => void server.kill('SIGKILL');
  const endpoint = `http://127.0.0.1:${port}`;
  const at = (path, query = '') =>
    `${endpoint}/${azure.account}/${BUCKET}${path}?${query}${accountSas()}`;
  for (const deadline = Date.now() + 60_000; ; await sleep(50)) {
    const error = await ask(at('', 'restype=container&'), { method: 'PUT' }).catch((e) => e);
    if (!(error instanceof Error)) break;
    if (Date.now() < deadline && server.exitCode === null) continue;
    stop();
    throw error;
  }
  return {
    endpoint,
    stop,
    environmentFor: (origin) => ({
      AZURE_STORAGE_CONNECTION_STRING: `AccountName=${azure.account};AccountKey=${azure.accountKey};BlobEndpoint=${origin}/${azure.account};`,
    }),
    async keysIn(prefix) {
      const query = `restype=container&comp=list&prefix=${encodeURIComponent(`${prefix}/`)}&`;
      const names = (await ask(at('', query))).match(/(?<=<Name>)[^<]+/g) ?? [];
      return names.map((name) => name.replace(/&\w+;/g, '?').slice(prefix.length + 1));
    },
    put: (key, body, headers = {}) =>
      ask(at(`/${key}`), {
        method: 'PUT',
        body,
        headers: { 'x-ms-blob-type': 'BlockBlob', ...headers },
      }),
  };
}

const kinds = {
  s3: { start: startS3, configure: configureS3 },
  gs: { start: startGcs, configure: configureGcs },
  az: { start: startAzurite, configure: configureAzure },
};

export const schemes = Object.keys(kinds);

/**
 * A store for the tests of one suite, usable once they run. This process's environment, and so its
 * children's, points at it.
 */
export function useStore(scheme) {
  const { start, configure } = kinds[scheme];
  const keyOf = (url) => url.slice(`${scheme}://${BUCKET}/`.length);
  const server = {};
  const pointAt = (origin, options) => {
    Object.assign(process.env, server.environmentFor(origin));
    configure(options);
  };
  beforeAll(async () => void Object.assign(server, await start()));
  beforeEach(() => pointAt(server.endpoint));
  afterAll(() => server.stop?.());
  return {
    configure,
    endpoint: () => server.endpoint,
    /** A URL with nothing at it yet. */
    freshUrl: () => `${scheme}://${BUCKET}/${crypto.randomUUID().slice(0, 8)}/checkpoint`,
    /** The names of all objects below a URL, sorted. */
    filesIn: async (url) => (await server.keysIn(keyOf(url))).sort(),
    /** Writes an object as another program would. */
    write: (url, ...rest) => server.put(keyOf(url), ...rest),
    /** Sends the requests of this process and its children through a faulty proxy until the test ends. */
    async behindProxy(options = {}) {
      const proxy = await startProxy(server.endpoint);
      pointAt(proxy.endpoint, options);
      return proxy;
    },
  };
}
