// The AWS SDK is the reference for endpoints and signatures. Nothing here leaves loopback.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { S3Client as Sdk } from '@aws-sdk/client-s3';
import { beforeEach, expect, test } from 'vitest';
import { findAccess } from '../../../dist/lib/stores/s3-access.js';
import { S3Client } from '../../../dist/lib/stores/s3-client.js';
import { Transport } from '../../../dist/lib/transport/transport.js';
import { environmentFor } from '../../store/minio.js';
import { scratch } from '../../support/files.js';
import { listen, setEnv } from '../../support/web.js';

const credentials = { accessKeyId: 'dummy-id', secretAccessKey: 'dummy-key' };

beforeEach(() => setEnv({ ...environmentFor(''), AWS_ENDPOINT_URL: '' }));

function fileWith(text) {
  const path = join(scratch(), 'file');
  writeFileSync(path, text);
  return path;
}

const summary = ({ url, keys: _, ...rest }) => ({ url: url.href.replace(/\/$/, ''), ...rest });

test.each([
  ['bucket', {}, {}],
  ['a.b.c', { region: 'eu-west-1' }, {}],
  ['Old_Bucket', {}, {}],
  ['bucket', { region: 'cn-north-1' }, {}],
  ['bucket', { forcePathStyle: true }, { AWS_REQUEST_CHECKSUM_CALCULATION: 'when_required' }],
  ['bucket', {}, { AWS_USE_FIPS_ENDPOINT: 'true', AWS_USE_DUALSTACK_ENDPOINT: 'true' }],
  ['bucket', { endpoint: 'http://store.test:9000/base' }, {}],
  ['bucket', { endpoint: 'https://store.test', forcePathStyle: false, region: 'auto' }, {}],
  ['bucket', { endpoint: 'http://127.0.0.1:1', forcePathStyle: false }, {}],
  ['bucket', {}, { AWS_ENDPOINT_URL: 'http://a.test', AWS_ENDPOINT_URL_S3: 'http://b.test' }],
  [
    'bucket',
    {},
    { AWS_ENDPOINT_URL: 'http://a.test', AWS_IGNORE_CONFIGURED_ENDPOINT_URLS: 'true' },
  ],
  ['my--data--usw2-az1--x-s3', { region: 'us-west-2' }, {}],
  ['data--usw2-lax1-az1--x-s3', { region: 'us-west-2' }, {}],
  ['data--use1-az4--x-s3', {}, { AWS_S3_DISABLE_EXPRESS_SESSION_AUTH: 'true' }],
])('%s with %j and %j is where the SDK finds it', async (bucket, options, env) => {
  setEnv(env);
  const ours = await findAccess(bucket, { ...options, credentials });
  const theirs = await findAccess(bucket, { ...options, credentials, profile: 'asks-the-sdk' });
  expect(summary(ours)).toEqual(summary(theirs));
});

test("an endpoint in AWS's config file applies, though the keys are in the environment", async () => {
  setEnv({ AWS_CONFIG_FILE: fileWith('[default]\nendpoint_url = http://store.test\n') });
  expect((await findAccess('bucket', {})).url.host).toBe('bucket.store.test');
});

test("AWS's config file can turn the environment's endpoint off", async () => {
  setEnv({
    AWS_ENDPOINT_URL: 'http://store.test',
    AWS_CONFIG_FILE: fileWith('[default]\nignore_configured_endpoint_urls = true\n'),
  });
  expect((await findAccess('bucket', {})).url.host).toBe('s3.us-east-1.amazonaws.com');
});

test("a role is assumed through the environment's proxy", async () => {
  const proxy = await listen((_, response) =>
    response.end(`<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
      <AccessKeyId>role-id</AccessKeyId><SecretAccessKey>dummy</SecretAccessKey>
      <SessionToken>dummy</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>
      </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`),
  );
  const sts = await listen((_, response) => response.writeHead(400).end());
  setEnv({
    AWS_ACCESS_KEY_ID: '',
    AWS_ROLE_ARN: 'arn:aws:iam::123456789012:role/dummy',
    AWS_WEB_IDENTITY_TOKEN_FILE: fileWith('dummy'),
    AWS_ENDPOINT_URL_STS: sts.url,
    HTTP_PROXY: proxy.url,
  });
  const access = await findAccess('bucket', {});
  expect((await access.keys(false)).accessKeyId).toBe('role-id');
  expect([proxy.requests[0].url, sts.requests]).toEqual([`${sts.url}/`, []]);
});

test('a directory bucket is reached in one session, but for copies, and signed as by the SDK', async () => {
  const session = { accessKeyId: 'session-id', secretAccessKey: 'session-key' };
  const site = await listen((_, response) =>
    response.end(`<CreateSessionResult><Credentials><SessionToken>token</SessionToken>
      <SecretAccessKey>session-key</SecretAccessKey><AccessKeyId>session-id</AccessKeyId>
      </Credentials></CreateSessionResult>`),
  );
  const client = new S3Client('data--use1-az4--x-s3', { endpoint: site.url, credentials });
  const transport = new Transport({ proxies: { httpProxy: '', httpsProxy: '', noProxy: '' } });
  for (const headers of [{}, {}, { 'x-amz-copy-source': 'a/b' }]) {
    const request = { method: 'PUT', key: "a b+é(')/c", query: { x: '1 +/=' }, headers };
    await transport.retry((attempt) => client.tell(attempt, request), {
      explain: (error) => error,
    });
  }
  const tokens = site.requests.map(({ headers }) => headers['x-amz-s3session-token']);
  expect(tokens).toEqual([undefined, 'token', 'token', undefined]);

  for (const [i, { method, url, headers }] of site.requests.entries()) {
    const sdk = new Sdk({ credentials: tokens[i] ? session : credentials, region: 'us-east-1' });
    const { pathname: path, searchParams } = new URL(url, site.url);
    const { authorization, 'content-length': _, ...signed } = headers;
    const date = headers['x-amz-date'].replace(/(....)(..)(..)T(..)(..)/, '$1-$2-$3T$4:$5:');
    const theirs = await (await sdk.config.signer()).sign(
      { method, path, query: Object.fromEntries(searchParams), headers: signed },
      { signingDate: new Date(date), signingService: 's3express' },
    );
    expect(authorization).toBe(theirs.headers.authorization);
  }
});
