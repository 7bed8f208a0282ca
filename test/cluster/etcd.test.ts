// Real etcd, as it is run in earnest: with three members, and with a quota.
import { once } from 'node:events';
import { Etcd3 } from 'etcd3';
import { joinCluster, restore } from 'tensorkeep';
import { expect, onTestFinished, test } from 'vitest';
import { expectFailure } from '../support/data.js';
import { freshPath } from '../support/files.js';
import { fromEach, runRanks, startRank } from '../support/ranks.js';
import { startEtcd, startEtcdMembers } from './etcd.js';

function clientOf(etcd) {
  const client = new Etcd3({ hosts: `http://${etcd.host}` });
  onTestFinished(() => client.close());
  return client;
}

test('saves go on past a frozen member, and stay away from it', async () => {
  const members = await startEtcdMembers();
  onTestFinished(() => Promise.all(members.map((member) => member.stop())));
  const path = freshPath();
  const coordinator = `etcd://${members.map(({ host }) => host)}/job`;
  const body = `
    const saveAll = async () => {
      for (let i = 0; i < 5; i++) await save(path, { i }, { cluster, overwrite: true });
      say('saved');
      await once(process.stdin, 'data');
    };
    for (let phase = 0; phase < 3; phase++) await saveAll();
    process.stdin.destroy();
    await cluster.close();`;
  const options = { coordinator, leaseMs: 15_000 };
  const ranks = [0, 1].map((rank) => startRank(rank, 2, options, { path }, body));
  const allPause = () =>
    Promise.all(ranks.map(({ child, said }) => Promise.race([once(child.stdout, 'data'), said])));
  const goOn = () => ranks.map(({ child }) => child.stdin.write('\n'));
  const requestsOf = async ({ host }) => {
    const metrics = await (await fetch(`http://${host}/metrics`)).text();
    return Number(/^grpc_server_started_total\{grpc_method="Txn".* (\d+)$/m.exec(metrics)[1]);
  };

  await allPause();
  expect(await requestsOf(members[1])).toBe(0);
  members[0].server.kill('SIGSTOP');
  goOn();
  await allPause();
  members[0].server.kill('SIGCONT'); // It now carries out what it was sent.
  const before = await requestsOf(members[0]);
  goOn();
  await allPause();
  expect(await requestsOf(members[0])).toBeLessThanOrEqual(before + ranks.length);
  goOn();
  const said = await Promise.all(ranks.map(({ said }) => said));
  expect(said).toEqual(fromEach(2, 'saved', 'saved', 'saved'));
  expect(await restore(path)).toEqual({ i: 4 });
});

test.each([true, false])('with compact: %s, the history is bounded or kept', async (compact) => {
  const etcd = await startEtcd({ more: ['--unsafe-no-fsync'] });
  onTestFinished(() => etcd.stop());
  const options = { coordinator: etcd.freshUrl(), etcd: { compact } };
  await runRanks(2, options, {}, 'for (let i = 0; i < 400; i++) await cluster.barrier();');
  const early = clientOf(etcd).kv.range({ key: Buffer.from('any'), revision: 300 });
  if (compact) await expect(early).rejects.toThrow(/compacted/);
  else expect(Number((await early).header.revision)).toBeGreaterThan(1000);
});

test('a quota that something else has filled is named', async () => {
  const etcd = await startEtcd({ more: ['--quota-backend-bytes', `${2 ** 20}`] });
  onTestFinished(() => etcd.stop());
  const client = clientOf(etcd);
  const fill = async () => {
    for (;;) await client.put('other').value(Buffer.alloc(200_000));
  };
  await expect(fill()).rejects.toThrow(/space exceeded/);
  const joining = joinCluster({ coordinator: etcd.freshUrl(), rank: 0, size: 2 });
  await expectFailure(joining, 'IO', /etcd at .* has used up its space quota.*alarm disarm/);
});
