// With a certificate that the peers' openssl makes for loopback.
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:https';
import { connect } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { restore } from 'tensorkeep';
import { expect, test } from 'vitest';
import { outputOf } from '../support/child.js';
import { expectFailure } from '../support/data.js';
import { scratch } from '../support/files.js';
import { listen, pathOf, sendFile, serve } from '../support/web.js';
import { fixtures } from './support.js';

const peers = process.env.TENSORKEEP_PEERS ?? join(tmpdir(), 'tensorkeep-peers');

test('https checks certificates, tunnels through a proxy, and is never left for http', async () => {
  const [key, cert] = ['key', 'cert'].map((name) => join(scratch(), name));
  const options =
    '-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1';
  execFileSync(
    join(peers, 'jax/bin/openssl'),
    ['req', ...options.split(' '), '-keyout', key, '-out', cert],
    { stdio: 'pipe' },
  );
  const plain = await serve(fixtures);
  const site = await listen(
    (request, response) => {
      if (pathOf(request) !== '/down') sendFile(request, response, fixtures);
      else response.writeHead(302, { location: `${plain.url}/w.npy` }).end();
    },
    (handle) => createServer({ key: readFileSync(key), cert: readFileSync(cert) }, handle),
  );
  const url = site.url.replace('http', 'https');
  await expectFailure(restore(`${url}/w.npy`), 'IO', /self.signed certificate/);

  const proxy = await listen((_, response) => response.writeHead(405).end());
  const logins = new Set();
  proxy.server.on('connect', ({ headers }, client) => {
    logins.add(headers['proxy-authorization']);
    const server = connect(site.server.address().port, '127.0.0.1');
    client.write('HTTP/1.1 200 OK\r\n\r\n');
    for (const [from, to] of [
      [client, server],
      [server, client],
    ])
      from.on('error', () => to.destroy()).pipe(to);
  });
  for (const HTTPS_PROXY of ['', proxy.url.replace('//', '//me:dummy@')]) {
    await outputOf(
      { url, file: join(fixtures, 'w.npy') },
      `assert.deepEqual(await restore(url + '/w.npy'), await restore(file));
      await assert.rejects(restore(url.replace('127.0.0.1', 'localhost')), /does not match cert/);
      await assert.rejects(restore(url + '/down'), /scheme http:/);`,
      { NODE_EXTRA_CA_CERTS: cert, HTTPS_PROXY },
    );
  }
  expect([...logins]).toEqual([`Basic ${btoa('me:dummy')}`]);
  expect(site.requests.filter(({ headers }) => headers['proxy-authorization'])).toEqual([]);
  expect(plain.requests).toEqual([]);
});
