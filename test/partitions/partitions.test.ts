// Each rank has a network namespace of its own, with a link to the one in which this file, etcd and
// the store run. Start it with ./run.
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { restore } from 'tensorkeep';
import { afterAll, expect, test } from 'vitest';
import { startEtcd } from '../cluster/etcd.js';
import { environmentFor } from '../store/minio.js';
import { startProxy } from '../store/proxy.js';
import { isMarker, useMinio } from '../store/rig.js';
import { expectedState } from '../support/cluster-state.js';
import { expectSame } from '../support/data.js';
import { startRank } from '../support/ranks.js';

const SERVERS = '10.77.0.1';
const minio = useMinio();
const etcd = await startEtcd({ address: SERVERS });
afterAll(() => etcd.stop());

const ip = (words) => execFileSync('ip', words.split(' '));
let hosts = 0;

/** A cut link loses packets in silence, in both directions. */
function newHost() {
  const number = ++hosts;
  const [name, address, gateway] = [`host${number}`, `10.77.${number}.2`, `10.77.${number}.1`];
  ip(`netns add ${name}`);
  ip(`link add ${name} type veth peer name eth0 netns ${name}`);
  ip(`address add ${gateway}/24 dev ${name}`);
  ip(`link set ${name} up`);
  ip(`-n ${name} address add ${address}/24 dev eth0`);
  ip(`-n ${name} link set eth0 up`);
  ip(`-n ${name} route add ${SERVERS} via ${gateway}`);
  return {
    name,
    address,
    cut: () => ip(`route add blackhole ${address}`),
    mend: () => ip(`route delete blackhole ${address}`),
  };
}

const isPut = (pattern) => (request) => request.method === 'PUT' && pattern.test(request.url);
const phases = {
  'before the call': undefined,
  'as the primary begins': isPut(/\.lock$/),
  'as data is written': isPut(/checkpoint\/d\/\w+\.0\b/),
  "as a rank's index is left": isPut(/rank-1\.share/),
  'as the marker is written': isMarker,
  'after the commit': isPut(/checkpoint\/manifest/),
};

/** Two ranks overwrite version 1 with version 2 across a partition, and save version 3 after it. */
async function overwriteAcross(victim, isMoment) {
  const [path, proxy] = [minio.freshUrl(), await startProxy(minio.endpoint, SERVERS)];
  const machines = [newHost(), newHost()];
  const coordinator = etcd.freshUrl();
  const ranks = machines.map(({ name }, rank) =>
    startRank(
      rank,
      2,
      {
        ...{ coordinator, leaseMs: 6000 },
        env: { ...environmentFor(proxy.endpoint), TEST_CHILD_NETNS: name },
      },
      { path },
      `
      const pause = async (word) => { say(word); await once(process.stdin, 'data'); };
      const saveVersion = async (version) => save(path, await shardedState(cluster, version), { cluster, overwrite: true });
      await saveVersion(1);
      configureS3({ timeoutMs: 2000, leaseMs: 6000 });
      await pause('saved');
      await pause(await attempt(() => saveVersion(2)));
      process.stdin.destroy();
      configureS3({ leaseMs: 6000 });
      await cluster.close();
      const again = await joinCluster(options);
      say(await attempt(async () => save(path, await shardedState(again, 3), { cluster: again, overwrite: true })));
      await again.close();`,
    ),
  );
  const allPause = () =>
    Promise.all(ranks.map(({ child, said }) => Promise.race([once(child.stdout, 'data'), said])));
  const goOn = () => ranks.map(({ child }) => child.stdin.write('\n'));

  await allPause();
  let isCut = false;
  const cut = () => {
    if (!isCut) machines[victim].cut();
    isCut = true;
  };
  if (isMoment) proxy.rule = (request) => void (isMoment(request) && cut());
  else cut();
  goOn();
  await allPause();
  expect(isCut).toBe(true);
  const { version } = await restore(path);
  expectSame(await restore(path), expectedState(version));

  machines[victim].mend();
  goOn();
  for (const [, during, after] of await Promise.all(ranks.map(({ said }) => said))) {
    expect(during).toMatch(version === 2 ? /^(ok|TIMEOUT)/ : /^TIMEOUT/);
    expect(after).toBe('ok');
  }
  expectSame(await restore(path), expectedState(3));
  return version;
}

test.each([
  [0, [1, 1, 1, 1, 2, 2]],
  [1, [1, 1, 1, 1, 2, 2]],
])(
  'rank %i is cut off in each phase of a save, which is whole or absent',
  async (victim, expected) => {
    const moments = Object.values(phases);
    expect(await Promise.all(moments.map((moment) => overwriteAcross(victim, moment)))).toEqual(
      expected,
    );
  },
);
