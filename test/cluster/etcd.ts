import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { freePort } from '../store/servers.js';

/** A self-signed certificate for 127.0.0.1, which serves the server and its clients alike. */
function certificateIn(directory) {
  const [cert, key] = [join(directory, 'cert.pem'), join(directory, 'key.pem')];
  const request =
    'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /O=test -addext subjectAltName=IP:127.0.0.1,DNS:localhost';
  execFileSync('openssl', [...request.split(' '), '-out', cert, '-keyout', key], {
    stdio: 'ignore',
  });
  return {
    flags: [
      '--cert-file',
      cert,
      '--key-file',
      key,
      '--trusted-ca-file',
      cert,
      '--client-cert-auth',
    ],
    pems: {
      ca: readFileSync(cert, 'utf8'),
      cert: readFileSync(cert, 'utf8'),
      key: readFileSync(key, 'utf8'),
    },
  };
}

/** Three members of one etcd, each as {@link startEtcd} gives it. */
export async function startEtcdMembers() {
  const urls = [];
  for (let i = 0; i < 3; i++) urls.push(`http://127.0.0.1:${await freePort()}`);
  const more = ['--initial-cluster', urls.map((url, i) => `member${i}=${url}`).join()];
  return Promise.all(
    urls.map((peers, i) => startEtcd({ peers, more: [...more, '--name', `member${i}`] })),
  );
}

/** Starts real etcd on loopback. Fails if test/store/setup has not installed it. */
export async function startEtcd({
  tls = false,
  address = '127.0.0.1',
  peers = '',
  more = [],
} = {}) {
  const data = mkdtempSync(join(tmpdir(), 'tensorkeep-etcd-'));
  const { flags = [], pems } = tls ? certificateIn(data) : {};
  const port = await freePort();
  const clients = `http${tls ? 's' : ''}://${address}:${port}`;
  peers ||= `http://127.0.0.1:${await freePort()}`;
  let prefixes = 0;
  const etcd = {
    pems,
    host: `${tls ? 'localhost' : address}:${port}`,
    freshUrl: () => `etcd${tls ? 's' : ''}://${etcd.host}/job-${++prefixes}`,
    async start() {
      etcd.server = spawn('etcd', [
        ...[
          '--data-dir',
          join(data, 'data'),
          '--heartbeat-interval',
          '50',
          '--election-timeout',
          '500',
        ],
        ...[
          '--listen-client-urls',
          clients,
          '--advertise-client-urls',
          clients,
          '--listen-peer-urls',
          peers,
        ],
        ...[
          '--initial-advertise-peer-urls',
          peers,
          '--initial-cluster',
          `default=${peers}`,
          ...flags,
          ...more,
        ],
      ]);
      let log = '';
      await new Promise((resolve, reject) => {
        etcd.server.on('error', reject).on('exit', () => reject(new Error(log)));
        etcd.server.stderr.on('data', (text) => {
          log += text;
          if (/serving (insecure )?client/.test(log)) resolve();
        });
      });
    },
    async kill() {
      if (etcd.server.kill('SIGKILL')) await once(etcd.server, 'exit');
    },
    async stop() {
      await etcd.kill();
      rmSync(data, { recursive: true, force: true });
    },
  };
  await etcd.start();
  return etcd;
}
