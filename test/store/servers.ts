import { spawn } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

export const peers = process.env.TENSORKEEP_PEERS ?? join(tmpdir(), 'tensorkeep-peers');

export const isSeaweedFs = process.env.TEST_STORE === 'seaweedfs';

/**
 * A TCP port for a server that is about to start. It lies below the ports that the kernel gives to
 * connections. This process holds the UDP port of that number until it ends, so no other test picks it.
 */
export async function freePort() {
  for (;;) {
    const port = randomInt(10_081, 32_768); // `fetch` refuses 10080, and many below it.
    const claim = createSocket('udp4').unref();
    try {
      await once(claim.bind(port, '127.0.0.1'), 'listening');
      const probe = createServer();
      await once(probe.listen(port, '127.0.0.1'), 'listening');
      await once(probe.close(), 'close');
      return port;
    } catch (error) {
      claim.close();
      if (error.code !== 'EADDRINUSE') throw error;
    }
  }
}

/** Each starts a store that keeps its files in `data`. */
export const servers = {
  minio({ data, port, credentials }) {
    const args = [
      ...['server', '--quiet', '--address', `127.0.0.1:${port}`],
      ...['--certs-dir', join(data, 'certs'), join(data, 'objects')],
    ];
    const env = {
      HOME: data,
      MINIO_ROOT_USER: credentials.accessKeyId,
      MINIO_ROOT_PASSWORD: credentials.secretAccessKey,
      MINIO_BROWSER: 'off',
      MINIO_UPDATE: 'off',
    };
    return spawn(join(peers, 'minio/bin/minio'), args, { stdio: 'ignore', env });
  },

  async seaweedfs({ data, port, credentials: { accessKeyId, secretAccessKey } }) {
    const credentials = [{ accessKey: accessKeyId, secretKey: secretAccessKey }];
    const identity = { name: 'test', credentials, actions: ['Admin', 'Read', 'Write', 'List'] };
    writeFileSync(join(data, 's3.json'), JSON.stringify({ identities: [identity] }));
    const flags = {
      dir: data,
      ip: '127.0.0.1',
      filer: true,
      s3: true,
      's3.port': port,
      's3.config': join(data, 's3.json'),
      's3.port.iceberg': 0,
      's3.localSocket': join(data, 's3.sock'),
      'filer.localSocket': join(data, 'filer.sock'),
      'master.peers': 'none',
      'master.telemetry': false,
      'master.volumeSizeLimitMB': 1000,
      'volume.max': 100,
    };
    for (const service of ['master', 'volume', 'filer'])
      flags[`${service}.port`] = await freePort();
    for (const service of ['master', 'volume', 'filer', 's3'])
      flags[`${service}.port.grpc`] = await freePort();
    const args = Object.entries(flags).map(([name, value]) => `-${name}=${value}`);
    return spawn(join(peers, 'seaweedfs/bin/weed'), ['server', ...args], {
      stdio: 'ignore',
      cwd: data,
      env: { HOME: data, TMPDIR: data },
    });
  },
};
