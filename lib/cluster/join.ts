import { createHash } from 'node:crypto';
import { traced } from '../base/diagnostics.js';
import { CheckpointError } from '../base/error.js';
import {
  aBoolean,
  anInteger,
  anything,
  checkArgument,
  checkOptions,
  isIntegerIn,
  isRecord,
  type Rule,
} from '../base/options.js';
import { thisPackage } from '../base/package.js';
import { cpuDevices, Device } from '../devices/device.js';
import { resolveLocation } from '../storage/location.js';
import { Cluster } from './cluster.js';
import { Link } from './link.js';
import {
  type ClusterSetup,
  COUNTERS_PER_MANAGER,
  type EtcdAddress,
  type EtcdOptions,
  MAX_MANAGERS,
} from './setup.js';

/** These are the options of {@link joinCluster}. */
export interface ClusterOptions {
  /**
   * Where the processes meet: a directory that all can reach, or
   * `etcd://host:port,host:port/prefix` (`etcds://` for TLS). [One
   * job](docs/coordination.md#one-job-at-a-time) uses it at a time.
   */
  readonly coordinator: string | URL;
  /** This process's CPU or CUDA devices. By default `cpuDevices(1)`. */
  readonly devices?: readonly Device[];
  /**
   * This process's rank. By default it comes from [the launcher's
   * environment](docs/coordination.md#launchers).
   */
  readonly rank?: number;
  /** The number of processes. By default it comes from the launcher's environment too. */
  readonly size?: number;
  /**
   * The ranks that take part, at most 16,384. The others do not call `joinCluster`. By default all
   * take part.
   */
  readonly ranks?: readonly number[];
  /** The rank that merges, publishes and prunes. By default it is the lowest that takes part. */
  readonly primary?: number;
  /** The deadline of each wait for a process that is alive but late. By default 600,000. */
  readonly timeoutMs?: number;
  /**
   * How long a process may be silent before it is taken for dead. It must be the same in all. By
   * default 30,000.
   */
  readonly leaseMs?: number;
  /** The credentials and settings for an etcd coordinator. */
  readonly etcd?: EtcdOptions;
}

const MAX_RANKS = 16_384;
const LONGEST_WAIT_MS = 7 * 24 * 3_600_000;

const isSetOf = (value: unknown, fits: (item: unknown) => boolean): boolean =>
  Array.isArray(value) &&
  value.length > 0 &&
  new Set(value).size === value.length &&
  [...value].every(fits);

const rules: Record<keyof ClusterOptions, Rule> = {
  coordinator: anything,
  devices: [
    'an array of distinct devices, as from cpuDevices() or cudaDevices()',
    (value) =>
      isSetOf(
        value,
        (device) => device instanceof Device && !device.backend.relay && device.rank === undefined,
      ),
  ],
  rank: anInteger(0),
  size: anInteger(1),
  ranks: ['an array of distinct ranks', (value) => isSetOf(value, (rank) => isIntegerIn(rank, 0))],
  primary: anInteger(0),
  timeoutMs: anInteger(100, LONGEST_WAIT_MS),
  leaseMs: anInteger(1000, LONGEST_WAIT_MS),
  etcd: anything,
};

/** No value is shown, since it may be a secret. */
function refuse(message: string): never {
  throw new CheckpointError('INVALID_ARGUMENT', message);
}

function etcdAddress(url: string, options: EtcdOptions): EtcdAddress {
  if (!isRecord(options)) refuse('The option etcd of joinCluster() must be an object');
  checkOptions('etcd', options, {
    ca: anything,
    cert: anything,
    key: anything,
    username: anything,
    password: anything,
    compact: aBoolean,
  });
  const [, scheme, list, prefix] = /^(etcds?):\/\/([^/@?]+)\/+([^@?]*[^/@?])\/*$/i.exec(url) ?? [];
  const hosts = list?.split(',').map((host) => (/:\d+$/.test(host) ? host : `${host}:2379`));
  if (!hosts?.every((host) => /^([\w.-]+|\[[\da-f:]+\]):\d+$/i.test(host)))
    refuse(
      'An etcd URL must be etcd://host:port/prefix, with no credentials or query; give those in the option etcd',
    );
  const { ca, cert, key, username, password } = options;
  const isPem = (pem: unknown): boolean =>
    (typeof pem === 'string' || pem instanceof Uint8Array) &&
    Buffer.from(pem as string).includes('-----BEGIN ');
  if (![ca, cert, key].every((pem) => pem === undefined || isPem(pem)) || !cert !== !key)
    refuse(
      "etcd's ca, cert and key must be the contents of PEM files, and cert and key go together",
    );
  if (
    (username ?? password) !== undefined &&
    !(typeof username === 'string' && typeof password === 'string')
  )
    refuse("etcd's username and password must both be strings");
  const tls = scheme.length > 'etcd'.length;
  if (!tls && (ca ?? cert)) refuse("etcd's ca, cert and key need a URL that starts with etcds://");
  return { ...options, hosts, tls, prefix: `/${prefix}/` };
}

function coordinatorOf({ coordinator, etcd }: ClusterOptions): ClusterSetup['coordinator'] {
  if (/^etcds?:/i.test(String(coordinator))) return etcdAddress(String(coordinator), etcd ?? {});
  if (
    !(coordinator instanceof URL || (coordinator && typeof coordinator === 'string')) ||
    /^(?!file:)\w+:\/\//i.test(String(coordinator))
  )
    refuse(
      'The option coordinator of joinCluster() must be a directory that all processes share, or etcd://host:port/prefix',
    );
  if (etcd) refuse('The option etcd needs a coordinator that starts with etcd:// or etcds://');
  return resolveLocation(coordinator);
}

/**
 * Joins the processes that [save together](docs/cluster.md), and resolves once all of them have
 * called it. They must run the same release of tensorkeep.
 *
 * @throws `INVALID_ARGUMENT` Neither the options nor the environment give a rank and a size.
 * @throws `ALREADY_EXISTS` A live process has this rank at the coordinator.
 * @throws `TIMEOUT` The coordinator or another process did not answer in time.
 * @example
 * // Under a launcher, leave out rank and size.
 * const cluster = await joinCluster({ coordinator: 'shared/meet', rank: 0, size: 1 });
 * const state = { weights: new Float32Array(4), data: cluster.perRank({ position: 0 }) };
 * await save('shared/checkpoint', state, { cluster });
 * await cluster.close();
 */
export function joinCluster(options: ClusterOptions): Promise<Cluster> {
  return traced(async () => {
    checkOptions('joinCluster()', options, rules);
    const coordinator = coordinatorOf(options);
    const { rank, size } = rankAndSize(options);
    if ((options.ranks?.length ?? size) > MAX_RANKS)
      throw new CheckpointError('LIMIT', `A cluster has at most ${MAX_RANKS} processes`);
    const ranks = options.ranks?.toSorted((a, b) => a - b) ?? [...Array(size).keys()];
    const { primary = ranks[0], timeoutMs = 600_000, leaseMs = 30_000 } = options;
    checkArgument(
      `With a size of ${size}, each rank`,
      Math.max(rank, ...ranks),
      anInteger(0, size - 1),
    );
    for (const [name, value] of Object.entries({
      "This process's rank": rank,
      'The primary': primary,
    }))
      checkArgument(name, value, ['one of the option ranks', () => ranks.includes(value)]);

    const devices = [...(options.devices ?? cpuDevices(1))];
    const members =
      ranks.length <= 16
        ? ranks.join()
        : `${ranks.length} with the digest ${createHash('sha256').update(ranks.join()).digest('hex').slice(0, 8)}`;
    const setup: ClusterSetup = {
      ...{ coordinator, rank, primary, ranks, timeoutMs, leaseMs },
      devices: devices.map(({ id }) => id),
      terms: `tensorkeep ${thisPackage().version} (protocol ${PROTOCOL}), the ranks ${members}, and a leaseMs of ${leaseMs}`,
      counters: new BigInt64Array(new SharedArrayBuffer(8 * COUNTERS_PER_MANAGER * MAX_MANAGERS)),
    };
    const link = new Link(setup);
    try {
      const [roster] = await link.ask(`Rank ${rank} cannot join the cluster`, 'join', []);
      return new Cluster(link, setup, devices, JSON.parse(roster));
    } catch (error) {
      await link.close();
      throw error;
    }
  });
}

/** Raised with each change to worker/status.ts that an earlier build would misread. */
const PROTOCOL = 4;

/** The variables for rank and size. A launcher that runs within another comes first. */
const launchers = [
  ['RANK', 'WORLD_SIZE'],
  ['OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE'],
  ['PMI_RANK', 'PMI_SIZE'], // MPICH and Intel MPI.
  ['SLURM_PROCID', 'SLURM_STEP_NUM_TASKS'],
  ['SLURM_PROCID', 'SLURM_NTASKS'],
  ['JOB_COMPLETION_INDEX', 'WORLD_SIZE'], // An indexed Job of Kubernetes.
] as const;

function numberIn(name: string): number {
  const text = process.env[name]?.trim() ?? '';
  if (/^\d{1,9}$/.test(text)) return Number(text);
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    `The environment variable ${name} must be a whole number, but is ${JSON.stringify(text)}`,
  );
}

/** What the options leave out comes from the environment. */
function rankAndSize(given: { rank?: number; size?: number }): {
  rank: number;
  size: number;
} {
  const { env } = process;
  const names = launchers.find(
    ([rank, size]) =>
      (given.rank !== undefined || env[rank]) && (given.size !== undefined || env[size]),
  );
  if (names)
    return { rank: given.rank ?? numberIn(names[0]), size: given.size ?? numberIn(names[1]) };
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    'joinCluster() finds no rank and size. Start the processes with torchrun, srun, mpirun or mpiexec, ' +
      'set RANK and WORLD_SIZE, or pass the options rank and size',
  );
}
