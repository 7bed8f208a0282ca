import { once } from 'node:events';
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import * as sdk from '@aws-sdk/client-s3';
import { freePort, isSeaweedFs, servers } from './servers.js';

const Bucket = 'checkpoints';

export const credentials = {
  accessKeyId: 'dummy-access-key',
  secretAccessKey: 'dummy-secret-key',
};

/** An environment in which the SDK looks nowhere but at `endpoint`. */
export const environmentFor = (endpoint) => ({
  AWS_ENDPOINT_URL_S3: endpoint,
  AWS_REGION: 'us-east-1',
  AWS_ACCESS_KEY_ID: credentials.accessKeyId,
  AWS_SECRET_ACCESS_KEY: credentials.secretAccessKey,
  AWS_SESSION_TOKEN: '',
  AWS_PROFILE: '',
  AWS_CONFIG_FILE: '/dev/null',
  AWS_SHARED_CREDENTIALS_FILE: '/dev/null',
  AWS_EC2_METADATA_DISABLED: 'true',
  AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: 'true',
});

/**
 * Starts a real store with one bucket, and points this process's environment, and so its children's,
 * at it. It is MinIO, or with TEST_STORE=seaweedfs that. Fails if test/store/setup has not installed it.
 */
export async function startMinio() {
  const data = mkdtempSync(join(tmpdir(), 'tensorkeep-store-'));
  const port = await freePort();
  const address = `127.0.0.1:${port}`;
  const start = isSeaweedFs ? servers.seaweedfs : servers.minio;
  const server = await start({ data, port, credentials });
  await once(server, 'spawn');
  const ended = once(server, 'exit');
  const stop = async () => {
    server.kill('SIGKILL');
    await ended;
    rmSync(data, { recursive: true, force: true });
  };
  const endpoint = `http://${address}`;
  const env = environmentFor(endpoint);
  Object.assign(process.env, env);
  const client = new sdk.S3Client({ endpoint, credentials, forcePathStyle: true, maxAttempts: 1 });
  for (const deadline = Date.now() + 60_000; ; await sleep(50)) {
    const error = await client.send(new sdk.CreateBucketCommand({ Bucket })).then(
      () => undefined,
      (e) => e,
    );
    if (error === undefined) break;
    if (Date.now() < deadline && server.exitCode === null) continue;
    await stop();
    throw error;
  }

  const at = (url) => ({ Bucket, Key: url.slice(`s3://${Bucket}/`.length) });
  let prefixes = 0;
  const minio = {
    endpoint,
    env,
    client,
    stop,
    at,
    /** A URL with nothing at it yet. */
    freshUrl: () => `s3://${Bucket}/test-${++prefixes}/checkpoint`,
    /** The names of all objects below a URL, sorted. */
    async filesIn(url) {
      const Prefix = `${at(url).Key}/`;
      const names = [];
      for await (const page of sdk.paginateListObjectsV2({ client }, { Bucket, Prefix }))
        names.push(...(page.Contents ?? []).map(({ Key }) => Key.slice(Prefix.length)));
      return names.sort();
    },
    /** The URLs of unfinished multipart uploads below a URL. */
    async uploadsIn(url) {
      const { Uploads = [] } = await client.send(new sdk.ListMultipartUploadsCommand({ Bucket }));
      return Uploads.map(({ Key }) => `s3://${Bucket}/${Key}`).filter((key) =>
        key.startsWith(`${url}/`),
      );
    },
    async read(url) {
      const { Body } = await client.send(new sdk.GetObjectCommand(at(url)));
      return Buffer.from(await Body.transformToByteArray());
    },
    write: (url, Body) =>
      client.send(new sdk.PutObjectCommand({ ...at(url), Body: Buffer.from(Body) })),
    remove: (url) => client.send(new sdk.DeleteObjectCommand(at(url))),
    /** Copies every object below a URL as it is, like `aws s3 sync`. */
    async download(url, directory) {
      for (const name of await minio.filesIn(url)) {
        mkdirSync(dirname(join(directory, name)), { recursive: true });
        writeFileSync(join(directory, name), await minio.read(`${url}/${name}`));
      }
      return directory;
    },
  };
  return minio;
}
