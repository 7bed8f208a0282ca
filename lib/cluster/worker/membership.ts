import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { CheckpointError } from '../../base/error.js';
import { groupBy } from '../../base/group.js';
import type { ClusterSetup } from '../setup.js';
import { type Coordinator, originOf, tryToClaim } from './coordinator.js';
import { parseStatus, RankError, type RankFailure, type RankStatus, toFailure } from './status.js';

const RETRY_MS = 200;

export interface Wait<T> {
  /** Gives the result once there is one. Throwing ends the wait with that error. */
  test(): T | undefined;
  /** The ranks that hold up the wait, and what they have not done, such as "called save()". */
  late(): readonly (readonly [rank: number, phase: string])[];
  /** The time limit. By default the cluster's `timeoutMs`. */
  readonly ms?: number;
  /** Asked at the deadline: whether to wait as long again. */
  extendsDeadline?(): boolean;
}

/** Why a peer is gone: its lease has run out, a newer process has its rank, or it has closed the cluster. */
type Absence = 'expired' | 'replaced' | 'left';

const seconds = (ms: number): string => `${ms / 1000} s`;

/**
 * Describes the late ranks, as in "ranks 1, 3 have not joined; rank 2 has not finished writing".
 */
function describeLate(late: ReturnType<Wait<unknown>['late']>): string {
  return [...groupBy(late, ([, phase]) => phase)]
    .map(([phase, entries]) => {
      const ranks = entries.map(([rank]) => rank);
      if (ranks.length === 1) return `rank ${ranks[0]} has not ${phase}`;
      const more = ranks.length > 10 ? ` and ${ranks.length - 10} more` : '';
      return `ranks ${ranks.slice(0, 10).join(', ')}${more} have not ${phase}`;
    })
    .join('; ');
}

/** Publishes this process's status, tracks its peers' statuses, and waits on them with deadlines. */
export class Membership {
  readonly setup: ClusterSetup;
  /** This process's status. Call `publish` after each change. */
  readonly own: RankStatus;
  /** The ranks whose statuses this process reads. */
  readonly peers: readonly number[];
  /** Called whenever any status may have changed. */
  readonly observers = new Set<() => void>();
  readonly #coordinator: Coordinator;
  readonly #statuses = new Map<number, RankStatus>();
  /** The peers' ids, from the handshake on. A status with another id is a newer process's. */
  readonly #ids = new Map<number, string>();
  readonly #absences = new Map<number, Absence>();
  #isWatching = false;
  #hasClaimed = false;
  #isStale = true;
  #isSending = false;
  #isNotifying = false;
  #isStopped = false;
  #sentAt = performance.now();
  #renewedAt = performance.now();
  #sendError: Error | undefined;
  readonly #heartbeat: NodeJS.Timeout;

  constructor(coordinator: Coordinator, setup: ClusterSetup) {
    this.#coordinator = coordinator;
    this.setup = setup;
    this.own = { id: randomUUID(), origin: originOf(setup), rounds: {}, finished: 0 };
    this.peers = this.isPrimary
      ? setup.ranks.filter((rank) => rank !== setup.rank)
      : [setup.primary];
    this.#heartbeat = setInterval(
      () => {
        void this.#send();
        this.#notify();
      },
      Math.min(setup.leaseMs / 5, 5000),
    );
  }

  get isPrimary(): boolean {
    return this.setup.rank === this.setup.primary;
  }

  /** A peer's last known status, even if the peer is gone. */
  statusOf(rank: number): RankStatus | undefined {
    return this.#statuses.get(rank);
  }

  isPresent(rank: number): boolean {
    return this.#statuses.has(rank) && !this.#absences.has(rank);
  }

  /** Whether a peer is present, and this process would have heard if it were not. */
  hasInSight(rank: number): boolean {
    return this.isPresent(rank) && !this.#isCutOff;
  }

  /** Waits until the rank is this process's. The lease of an earlier process may outlast `timeoutMs`. */
  async claim(): Promise<void> {
    this.publish();
    await this.until({
      test: () => this.#hasClaimed || undefined,
      late: () => [],
      extendsDeadline: () => this.#sendError === undefined,
    });
  }

  /** Ends the handshake: from now on, only the processes seen so far count as peers. */
  pinPeers(): void {
    for (const [rank, { id }] of this.#statuses) this.#ids.set(rank, id);
  }

  publish(): void {
    this.#isStale = true;
    queueMicrotask(() => this.#isStale && void this.#send());
    this.#notify();
  }

  /** Waits until the coordinator has this process's status, or sending has failed. */
  async flush(): Promise<void> {
    await this.until({
      test: () => (this.#hasClaimed && (this.#isStale || this.#isSending) ? undefined : true),
      late: () => [],
    }).catch(() => {});
  }

  stop(): void {
    this.#isStopped = true;
    clearInterval(this.#heartbeat);
    this.#coordinator.close();
  }

  errorOf(failure: RankFailure): RankError {
    return new RankError(failure, this.setup.rank);
  }

  failureOf(error: unknown): RankFailure {
    return toFailure(error, this.setup.rank);
  }

  /** Resolves with the result of `wait.test`. Fails before the deadline if a late rank is gone. */
  until<T>(wait: Wait<T>): Promise<T> {
    const { ms = this.setup.timeoutMs } = wait;
    return new Promise<T>((resolve, reject) => {
      const check = (isOverdue = false): void => {
        try {
          const result = wait.test();
          if (result === undefined) this.throwIfStuck(wait, isOverdue ? ms : undefined);
          if (result === undefined) return;
          resolve(result);
        } catch (error) {
          reject(error);
        }
        clearTimeout(timer);
        this.observers.delete(check);
      };
      const timer = setTimeout(
        () => (wait.extendsDeadline?.() ? timer.refresh() : check(true)),
        ms,
      );
      this.observers.add(check);
      check();
    });
  }

  get #isCutOff(): boolean {
    return this.#sendError !== undefined && performance.now() - this.#sentAt > this.setup.leaseMs;
  }

  /** Throws if the coordinator or a late rank is gone, or else if the wait is overdue. */
  throwIfStuck(wait: Pick<Wait<unknown>, 'late'>, overdueMs?: number): void {
    if (this.#sendError instanceof CheckpointError) throw this.#sendError;
    if (this.#isCutOff || (this.#sendError && overdueMs !== undefined)) {
      throw new CheckpointError(
        'TIMEOUT',
        `the coordinator, ${this.#coordinator.name}, has not answered for ${seconds(Math.round(performance.now() - this.#sentAt))}: ${this.#sendError?.message}`,
      );
    }
    if (overdueMs === undefined && (this.#absences.size === 0 || this.#ids.size === 0)) return;
    const late = wait.late();
    const gone = this.#ids.size > 0 && late.find(([rank]) => this.#absences.has(rank));
    if (gone) {
      const reasons = {
        expired: `has been silent for ${seconds(this.setup.leaseMs)}, so it is taken for dead`,
        replaced: `another process has taken its place at ${this.#coordinator.name}`,
        left: 'has left the cluster',
      };
      throw new CheckpointError(
        'TIMEOUT',
        `${describeLate([gone])}, and ${reasons[this.#absences.get(gone[0]) as Absence]}`,
      );
    }
    if (overdueMs !== undefined)
      throw new CheckpointError(
        'TIMEOUT',
        `after ${seconds(overdueMs)}, ${describeLate(late)}; the option timeoutMs of joinCluster() sets that deadline`,
      );
  }

  #receive(rank: number, text: string | undefined): void {
    const status = text === undefined ? undefined : parseStatus(text);
    if (status === undefined) {
      this.#absences.set(rank, 'expired');
    } else if ((this.#ids.get(rank) ?? status.id) !== status.id) {
      this.#absences.set(rank, 'replaced');
    } else {
      this.#statuses.set(rank, status);
      if (status.left) this.#absences.set(rank, 'left');
      else this.#absences.delete(rank);
    }
    this.#notify();
  }

  /** Calls the observers soon, once for any number of changes. */
  #notify(): void {
    if (this.#isNotifying) return;
    this.#isNotifying = true;
    setImmediate(() => {
      this.#isNotifying = false;
      for (const observer of [...this.observers]) if (this.observers.has(observer)) observer();
    });
  }

  /** Whether a newer job has replaced all peers. This process must then not overwrite its successor's status. */
  get #isSuperseded(): boolean {
    return (
      this.#ids.size > 0 && this.peers.every((rank) => this.#absences.get(rank) === 'replaced')
    );
  }

  async #send(): Promise<void> {
    if (this.#isSending || this.#isStopped) return;
    this.#isSending = true;
    try {
      if (!this.#isWatching)
        await this.#coordinator.watch(this.peers, (rank, text) => this.#receive(rank, text));
      this.#isWatching = true;
      while (!this.#hasClaimed) {
        this.#hasClaimed = await tryToClaim(this.#coordinator, this.setup, this.own);
        this.#sentAt = performance.now();
        this.#sendError = undefined;
        if (!this.#hasClaimed) await sleep(RETRY_MS);
        if (this.#isStopped) return;
      }
      do {
        const verb =
          this.#isStale && performance.now() - this.#renewedAt < this.setup.leaseMs / 3
            ? 'publish'
            : 'renew';
        if (verb === 'publish') this.#isStale = false;
        if (!this.#isSuperseded) await this.#coordinator[verb](JSON.stringify(this.own));
        this.#sentAt = performance.now();
        if (verb === 'renew') this.#renewedAt = this.#sentAt;
      } while (this.#isStale);
      this.#sendError = undefined;
    } catch (error) {
      this.#sendError = error as Error;
      this.#isStale = true;
      setTimeout(() => void this.#send(), RETRY_MS);
    }
    this.#isSending = false;
    this.#notify();
  }
}

// The primary publishes a fresh id. Each follower answers with that id and its own, and the primary's
// roster repeats the followers' ids. So neither side can mistake a status that an earlier attempt
// has left behind for a current one. The fields used here keep their names in every release, so that
// processes of different releases get as far as comparing their terms.

type Roster = NonNullable<RankStatus['roster']>;

async function admit(membership: Membership): Promise<Roster> {
  const { own, peers, setup } = membership;
  const answerOf = (rank: number): RankStatus | undefined => {
    const status = membership.statusOf(rank);
    return status?.follows === own.id ? status : undefined;
  };
  membership.publish();
  try {
    await membership.until({
      test() {
        const differing = peers.find(
          (rank) => (answerOf(rank)?.terms ?? setup.terms) !== setup.terms,
        );
        if (differing === undefined) return peers.every(answerOf) || undefined;
        throw new CheckpointError(
          'MISMATCH',
          `the primary has ${setup.terms}, but rank ${differing} has ${answerOf(differing)?.terms}`,
        );
      },
      late: () => peers.filter((rank) => !answerOf(rank)).map((rank) => [rank, 'joined']),
    });
  } catch (error) {
    own.refusal = membership.failureOf(error);
    throw error;
  } finally {
    own.roster = setup.ranks.map((rank) =>
      rank === setup.rank
        ? [own.id, setup.devices]
        : [answerOf(rank)?.id ?? '', answerOf(rank)?.devices ?? []],
    );
    membership.publish();
  }
  membership.pinPeers();
  // The roster is large, so it goes once every follower has read it and withdrawn its devices.
  const dropRoster = (): void => {
    if (peers.some((rank) => membership.statusOf(rank)?.devices)) return;
    own.roster = undefined;
    membership.observers.delete(dropRoster);
  };
  membership.observers.add(dropRoster);
  return own.roster;
}

async function requestAdmission(membership: Membership): Promise<Roster> {
  const { own, setup } = membership;
  Object.assign(own, { terms: setup.terms, devices: setup.devices });
  membership.publish();
  const roster = await membership.until({
    test() {
      const status = membership.statusOf(setup.primary);
      if (status?.id !== own.follows) {
        own.follows = status?.id;
        membership.publish();
      }
      if (!status?.roster?.some(([id]) => id === own.id)) return undefined;
      if (status.refusal) throw membership.errorOf(status.refusal);
      return status.roster;
    },
    late: () => [
      [
        setup.primary,
        `admitted rank ${setup.rank}: it has not joined, or another process has this rank`,
      ],
    ],
    ms: setup.timeoutMs + setup.leaseMs, // The primary's own deadline says who is missing.
  });
  membership.pinPeers();
  Object.assign(own, { terms: undefined, devices: undefined });
  membership.publish();
  return roster;
}

/** Waits until all ranks have joined, and gives the ids of each rank's devices. */
export async function handshake(membership: Membership): Promise<(readonly string[])[]> {
  await membership.claim();
  return (await (membership.isPrimary ? admit(membership) : requestAdmission(membership))).map(
    ([, devices]) => devices,
  );
}
