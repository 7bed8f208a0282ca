// The credentials of Google Cloud Storage and Azure. Every server is on loopback, and each vendor's
// library is kept to one source of credentials, so that none asks for a machine's own.

import { generateKeyPairSync, verify } from 'node:crypto';
import { once } from 'node:events';
import { cpSync, symlinkSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { configureAzure, configureGcs, restore, save } from 'tensorkeep';
import { afterEach, beforeEach, describe, expect, onTestFinished, test, vi } from 'vitest';
import { outputOf, root } from '../support/child.js';
import { expectFailure, noise } from '../support/data.js';
import { freshPath, scratch } from '../support/files.js';
import { peers } from './servers.js';
import { azure, containerSas, useStore } from './services.js';
import { openStore } from './verbs.js';

const stubEnv = (values) => {
  for (const [name, value] of Object.entries(values)) vi.stubEnv(name, value);
};

function fileWith(content, name = 'key.json', mode = 0o600) {
  const path = join(scratch(), name);
  writeFileSync(path, typeof content === 'string' ? content : JSON.stringify(content), { mode });
  return path;
}

beforeEach(() => {
  for (const name of Object.keys(process.env))
    if (/^(GOOGLE_|AZURE_|STORAGE_EMULATOR)/.test(name)) vi.stubEnv(name, undefined);
  stubEnv({
    CLOUDSDK_CONFIG: scratch(),
    METADATA_SERVER_DETECTION: 'none',
    AZURE_TOKEN_CREDENTIALS: 'AzureCliCredential',
  });
});
afterEach(() => vi.unstubAllEnvs());

/**
 * Issues tokens at any path that ends in /token. As a store, it takes the first token for expired, and
 * refuses the others with a message that repeats them.
 */
async function startIssuer(refusal) {
  const issuer = { grants: [], requests: [], url: '' };
  const server = createServer(async (request, response) => {
    const { url, headers } = request;
    const grant = Object.fromEntries(new URLSearchParams(await text(request)));
    if (url.endsWith('/token')) {
      const access_token = `hunter2-${issuer.grants.push({ url, ...grant })}`;
      const answer = refusal ? refusal(grant) : { access_token, expires_in: 3600 };
      response.writeHead(refusal ? 400 : 200, { 'content-type': 'application/json' });
      return response.end(JSON.stringify(answer));
    }
    issuer.requests.push(headers);
    const message = `not for ${headers.authorization}`;
    response.writeHead(headers.authorization === 'Bearer hunter2-1' && !issuer.keeps ? 401 : 403);
    response.end(
      headers['x-ms-version']
        ? `<Error><Message>${message}</Message></Error>`
        : JSON.stringify({ error: { message } }),
    );
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  issuer.url = `http://127.0.0.1:${server.address().port}`;
  return issuer;
}

async function expectRefusal(work, code, message) {
  expect((await expectFailure(work, code, message)).message).not.toContain('hunter2');
}

/** The code and the message with which a restore fails in an installation that has these peers. */
function failureWith(packages, url, setUp = '') {
  const alone = freshPath();
  const needed = ['dist', 'package.json', 'build/Release/tensorkeep.node', 'node_modules/@rgrove'];
  for (const name of needed) cpSync(join(root, name), join(alone, name), { recursive: true });
  for (const name of packages)
    symlinkSync(join(peers, 'azurite/node_modules', name), join(alone, 'node_modules', name));
  return outputOf(
    { alone, url },
    `const { restore, configureGcs } = await import(alone + '/dist/lib/index.js');
    ${setUp}
    await restore(url).catch(({ code, message }) => console.log(code, message));`,
  );
}

describe('Google Cloud Storage', () => {
  const url = 'gs://bucket/a';
  const { privateKey, publicKey } = generateKeyPairSync('rsa', { modulusLength: 2048 });
  const account = (issuer) => ({
    type: 'service_account',
    client_email: 'dummy@example.com',
    private_key: privateKey.export({ type: 'pkcs8', format: 'pem' }),
    token_uri: `${issuer.url}/token`,
  });
  const user = (issuer) => ({
    type: 'authorized_user',
    client_id: 'id',
    client_secret: 'hunter2-client',
    refresh_token: 'hunter2-refresh',
    token_uri: `${issuer.url}/token`,
  });

  test("signs for a token with a service account's key, and for another when that is refused", async () => {
    const issuer = await startIssuer();
    stubEnv({ GOOGLE_APPLICATION_CREDENTIALS: fileWith(account(issuer)) });
    configureGcs({ endpoint: issuer.url });
    await expectRefusal(restore(url), 'IO', /403 \(not for Bearer \[secret\]\)/);
    expect(issuer.grants).toHaveLength(2);
    const [{ grant_type, assertion }] = issuer.grants;
    const [header, claims, signature] = assertion.split('.');
    const decode = (part) => Buffer.from(part, 'base64url');
    expect(grant_type).toBe('urn:ietf:params:oauth:grant-type:jwt-bearer');
    expect(verify('sha256', Buffer.from(`${header}.${claims}`), publicKey, decode(signature))).toBe(
      true,
    );
    expect(JSON.parse(decode(claims))).toMatchObject({
      iss: 'dummy@example.com',
      aud: `${issuer.url}/token`,
      scope: 'https://www.googleapis.com/auth/devstorage.read_write',
    });
  });

  test("uses gcloud's login and its quota project, but not for an emulator", async () => {
    const issuer = await startIssuer();
    const login = { ...user(issuer), quota_project_id: 'payer' };
    const file = fileWith(login, 'application_default_credentials.json');
    stubEnv({ CLOUDSDK_CONFIG: join(file, '..'), STORAGE_EMULATOR_HOST: new URL(issuer.url).host });
    configureGcs();
    await expectFailure(restore(url), 'IO', /not for undefined/);
    expect(issuer.grants).toEqual([]);
    configureGcs({ endpoint: issuer.url });
    await expectRefusal(restore(url), 'IO', /403/);
    expect(issuer.grants[0]).toMatchObject({
      grant_type: 'refresh_token',
      refresh_token: 'hunter2-refresh',
    });
    expect(issuer.requests.at(-1)['x-goog-user-project']).toBe('payer');
  });

  test('says why credentials are of no use, without repeating them', async () => {
    const issuer = await startIssuer(({ refresh_token }) => ({
      error: 'invalid_grant',
      error_description: `${refresh_token} is revoked`,
    }));
    const endpoint = issuer.url;
    await expectRefusal(
      () => configureGcs({ credentials: 'hunter2' }),
      'INVALID_ARGUMENT',
      /parsed JSON/,
    );
    for (const [credentials, code, message] of [
      [user(issuer), 'IO', /answered 400 to the credentials.*invalid_grant: \[secret\] is revoked/],
      [{ ...account(issuer), private_key: 'hunter2' }, 'INVALID_ARGUMENT', /not a private key/],
      [{ private_key: 'hunter2' }, 'INVALID_ARGUMENT', /client_email is missing/],
    ]) {
      configureGcs({ endpoint, credentials });
      await expectRefusal(restore(url), code, message);
    }
    for (const [value, message] of [
      ['{"private_key":"hunter2"}', /GOOGLE_APPLICATION_CREDENTIALS names cannot be read/],
      [fileWith('hunter2'), /not a key in JSON/],
    ]) {
      stubEnv({ GOOGLE_APPLICATION_CREDENTIALS: value });
      configureGcs({ endpoint });
      await expectRefusal(restore(url), 'INVALID_ARGUMENT', message);
    }
  });

  test('needs google-auth-library only for other credentials, and says how to get it', async () => {
    const issuer = Object.assign(await startIssuer(), { keeps: true });
    const federated = {
      type: 'external_account',
      audience: 'dummy',
      subject_token_type: 'urn:ietf:params:oauth:token-type:jwt',
      token_url: `${issuer.url}/token`,
      credential_source: { file: fileWith('subject', 'subject') },
    };
    stubEnv({ GOOGLE_APPLICATION_CREDENTIALS: fileWith(federated) });
    const setUp = `configureGcs({ endpoint: '${issuer.url}' });`;
    const failures = [[], ['google-auth-library']].map((names) => failureWith(names, url, setUp));
    expect(await Promise.all(failures)).toEqual([
      expect.stringMatching(/^UNSUPPORTED.*npm install google-auth-library/),
      expect.stringMatching(/^IO.*not for Bearer \[secret\]/),
    ]);
    expect(issuer.grants).toMatchObject([{ subject_token: 'subject' }]);
  });
});

describe('Azure', () => {
  const store = useStore('az');
  const { account, accountKey } = azure;
  const endpoint = () => `${store.endpoint()}/${account}`;
  beforeEach(() => stubEnv({ AZURE_STORAGE_CONNECTION_STRING: undefined }));

  test.each([
    ['a key in the environment', () => [{}, { ACCOUNT: account, KEY: accountKey }]],
    ['a signature in the environment', () => [{}, { SAS_TOKEN: `?${containerSas()}` }]],
    [
      'a key as an option',
      () => [{ account, accountKey, endpoint: endpoint() }, { KEY: 'b3RoZXI=' }],
    ],
    [
      'a connection string with a signature',
      () => [
        { connectionString: `BlobEndpoint=${endpoint()}/;SharedAccessSignature=${containerSas()}` },
        { ACCOUNT: 'other', KEY: 'b3RoZXI=' },
      ],
    ],
  ])('writes, copies and reads with %s', async (_, settings) => {
    const [options, variables] = settings();
    for (const [name, value] of Object.entries({ SERVICE_ENDPOINT: endpoint(), ...variables }))
      vi.stubEnv(`AZURE_STORAGE_${name}`, value);
    const { put, copy, get } = await openStore(store.freshUrl(), options);
    await put('a é', noise(100));
    await copy('a é', 100, 'b');
    expect((await get('b', 0, 100)).bytes).toEqual(noise(100));
  });

  test('says why settings are of no use, without repeating them', async () => {
    const url = store.freshUrl();
    await expectRefusal(
      () => configureAzure({ accountKey: ['hunter2'] }),
      'INVALID_ARGUMENT',
      /a string/,
    );
    for (const [options, code, message] of [
      [{ accountKey: 'hunter2' }, 'INVALID_ARGUMENT', /no storage account is set/],
      [{ account: 'hunter2=', accountKey }, 'INVALID_ARGUMENT', /lower-case/],
      [{ account, accountKey: 'hunter2!' }, 'INVALID_ARGUMENT', /not base64/],
      [{ connectionString: 'hunter2' }, 'INVALID_ARGUMENT', /neither AccountName nor/],
      [{ sasToken: 'hunter2' }, 'INVALID_ARGUMENT', /sig=/],
      [{ account, accountKey: 'hunter2' }, 'IO', /403.*check the credentials/],
      [{ sasToken: containerSas('rl') }, 'IO', /403.*check the credentials/],
    ]) {
      configureAzure({ endpoint: endpoint(), ...options });
      await expectRefusal(save(url, 1), code, message);
    }
  });

  test("signs again by the store's clock", async () => {
    const proxy = await store.behindProxy();
    const now = Date.now() + 3_600_000;
    const headers = { date: new Date(now).toUTCString() };
    proxy.rule = (request) =>
      now - Date.parse(request.headers['x-ms-date']) > 900_000
        ? { status: 403, headers }
        : { headers };
    const url = store.freshUrl();
    await save(url, 1);
    expect(await restore(url)).toBe(1);
  });

  test("gets a token for an application's secret, and another when that is refused", async () => {
    const issuer = await startIssuer();
    stubEnv({
      AZURE_AUTHORITY_HOST: issuer.url,
      AZURE_TENANT_ID: 'tenant',
      AZURE_CLIENT_ID: 'id',
      AZURE_CLIENT_SECRET: 'hunter2-client',
    });
    const { copy } = await openStore('az://bucket/a', { endpoint: issuer.url });
    await expectRefusal(copy('a', 1, 'b'), 'IO', /not for Bearer \[secret\]/);
    expect(issuer.requests.at(-1)['x-ms-copy-source-authorization']).toBe('Bearer hunter2-2');
    expect(issuer.grants[1]).toEqual({
      url: '/tenant/oauth2/v2.0/token',
      grant_type: 'client_credentials',
      client_id: 'id',
      client_secret: 'hunter2-client',
      scope: 'https://storage.azure.com/.default',
    });
  });

  test('needs @azure/identity only for other credentials, and says how to get it', async () => {
    const issuer = await startIssuer();
    const token = JSON.stringify({ accessToken: 'hunter2-cli', expires_on: 4_000_000_000 });
    const az = fileWith(`#!/bin/sh\necho '${token}'`, 'az', 0o700);
    stubEnv({
      AZURE_STORAGE_SERVICE_ENDPOINT: issuer.url,
      PATH: `${join(az, '..')}:${process.env.PATH}`,
    });
    const failures = [[], ['@azure']].map((names) => failureWith(names, 'az://bucket/a'));
    expect(await Promise.all(failures)).toEqual([
      expect.stringMatching(/^UNSUPPORTED.*npm install @azure\/identity/),
      expect.stringMatching(/^IO.*403/),
    ]);
    expect(issuer.requests[0].authorization).toBe('Bearer hunter2-cli');
  });
});
