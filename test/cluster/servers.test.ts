// Real etcd, MinIO, Open MPI, MPICH and Orbax.
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { Etcd3 } from 'etcd3';
import { joinCluster, restore } from 'tensorkeep';
import { expect, onTestFinished, test } from 'vitest';
import { describe, python } from '../orbax/python.js';
import { useMinio } from '../store/rig.js';
import { root } from '../support/child.js';
import { expectedState } from '../support/cluster-state.js';
import { expectFailure, expectSame } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { fromEach, runRanks, startRank } from '../support/ranks.js';
import { startEtcd } from './etcd.js';

const minio = useMinio();

async function etcdForTest(options) {
  const etcd = await startEtcd(options);
  onTestFinished(() => etcd.stop());
  return etcd;
}

test('four ranks save to the store through etcd; three ranks, one process and Orbax restore', async () => {
  const [etcd, path] = [await etcdForTest(), minio.freshUrl()];
  const saved = await runRanks(
    4,
    { coordinator: etcd.freshUrl() },
    { path },
    `
    await save(path, await shardedState(cluster, 1), { cluster });
    say(await attempt(() => save(path, { rank: Int8Array.of(rank) }, { cluster, overwrite: true })));
    await save(path, await shardedState(cluster, 2), { cluster, overwrite: true });
    await cluster.close();`,
  );
  expect(saved).toEqual(fromEach(4, expect.stringMatching(/^MISMATCH/)));
  const restored = await runRanks(
    3,
    { coordinator: etcd.freshUrl() },
    { path },
    `
    await shardsMatch(cluster, await restore(path, { into: await shardedState(cluster, 0) }), 2);
    const manager = await CheckpointManager.open(path + '-run', { cluster, keep: [latestN(1)] });
    for (const step of [1, 2]) manager.save(step, await shardedState(cluster, step));
    await manager.wait();
    say((await manager.restore()).version);
    await manager.close();`,
  );
  expect(restored).toEqual(fromEach(3, 2));
  expectSame(await restore(path), expectedState(2));
  expect((await minio.filesIn(path)).filter((name) => /rank-/.test(name))).toEqual([]);

  const { version, ...arrays } = expectedState(2);
  const tree = {
    version,
    ...Object.fromEntries(Object.entries(arrays).map(([key, leaf]) => [key, describe(leaf)])),
  };
  const paths = [await minio.download(path, freshPath())];
  expect(
    python('restore', { paths }, { XLA_FLAGS: '--xla_force_host_platform_device_count=4' }),
  ).toEqual([{ tree }]);
});

test.each([
  [
    'mpirun.openmpi',
    '--allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo --mca plm isolated -np',
  ],
  // As within a Slurm job, whose variables every rank inherits.
  ['mpiexec.mpich', '-launcher fork -iface lo -genv SLURM_PROCID 0 -genv SLURM_NTASKS 1 -n'],
])(
  'the example trains under %s with four ranks, and resumes with three',
  async (launcher, flags) => {
    const run = freshPath();
    const mpirun = async (size, steps) => {
      const args = [
        ...flags.split(' '),
        `${size}`,
        process.execPath,
        join(root, 'examples/cluster.js'),
        run,
        `${steps}`,
      ];
      return (await promisify(execFile)(launcher, args)).stdout.trim().split('\n');
    };
    expect(await mpirun(4, 20)).toEqual(['4 ranks start at step 0', 'every weight is 20']);
    expect(await mpirun(3, 30)).toEqual(['3 ranks start at step 20', 'every weight is 30']);
  },
);

test.each(['SIGKILL', 'SIGSTOP'])(
  'when etcd gets %s, saves fail and name it; when it is back, they work',
  async (signal) => {
    const [etcd, path] = [await etcdForTest(), freshPath()];
    const options = { coordinator: etcd.freshUrl(), leaseMs: 2000 };
    const ranks = [0, 1].map((rank) =>
      startRank(
        rank,
        2,
        options,
        { path },
        `
      const pause = async (word) => { say(word); await once(process.stdin, 'data'); };
      await cluster.barrier();
      await pause('joined');
      await pause(await attempt(() => save(path, expectedState(1), { cluster })));
      process.stdin.destroy();
      while ((await attempt(() => cluster.barrier())) !== 'ok') await sleep(500);
      say(await attempt(() => save(path, expectedState(2), { cluster })));`,
      ),
    );
    const allPause = () => Promise.all(ranks.map(({ child }) => once(child.stdout, 'data')));
    const goOn = () => ranks.map(({ child }) => child.stdin.write('\n'));
    await allPause();
    if (signal === 'SIGKILL') await etcd.kill();
    else etcd.server.kill(signal);
    goOn();
    await allPause();
    expect(existsSync(path)).toBe(false);
    if (signal === 'SIGKILL') await etcd.start();
    else etcd.server.kill('SIGCONT');
    await sleep(3000);
    goOn();
    expect(await Promise.all(ranks.map(({ said }) => said))).toEqual(
      fromEach(
        2,
        'joined',
        expect.stringMatching(
          /^TIMEOUT: .*the coordinator, etcd at 127.0.0.1:\d+, has not answered/,
        ),
        'ok',
      ),
    );
    expectSame(await restore(path), expectedState(2));
  },
);

test('etcd with TLS, client certificates and passwords', async () => {
  const etcd = await etcdForTest({ tls: true });
  const { ca, cert, key } = etcd.pems;
  const credentials = {
    rootCertificate: Buffer.from(ca),
    certChain: Buffer.from(cert),
    privateKey: Buffer.from(key),
  };
  const admin = new Etcd3({ hosts: `https://${etcd.host}`, credentials });
  await admin.role('root').create();
  await (await admin.user('root').create('dummy-password')).addRole('root');
  await admin.auth.authEnable();
  admin.close();

  const login = { ...etcd.pems, username: 'root', password: 'dummy-password' };
  const said = await runRanks(
    2,
    { coordinator: etcd.freshUrl(), etcd: login },
    { path: freshPath() },
    `
    say(await attempt(() => save(path, expectedState(1), { cluster })));`,
  );
  expect(said).toEqual(fromEach(2, 'ok'));
  const join = (options) =>
    joinCluster({ coordinator: etcd.freshUrl(), rank: 0, size: 2, leaseMs: 2000, etcd: options });
  const error = await expectFailure(
    join({ ...login, password: 'wrong-password' }),
    'IO',
    /authentication failed/,
  );
  expect(error.message).not.toContain('wrong-password');
  await expectFailure(join(etcd.pems), 'IO', /do not accept each other/);
  await expectFailure(join({ ...login, ca: undefined }), 'TIMEOUT', /do etcd.ca and etcd.cert fit/);
});
