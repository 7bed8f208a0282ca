import { randomUUID } from 'node:crypto';
import { CheckpointError } from '../../base/error.js';
import type { ClusterSetup } from '../setup.js';
import type { Coordinator } from './coordinator.js';
import { type Fault, type Notice, parseNotice } from './notice.js';

const RETRY_MS = 200;

export interface Wait<T> {
  /** Gives the result once there is one. It may throw. */
  test(): T | undefined;
  /** The ranks that hold it up, and what they have not done, such as "called save()". */
  late(): readonly (readonly [rank: number, phase: string])[];
  /** By default the cluster's `timeoutMs`. */
  readonly ms?: number;
  /** Whether the clock starts again when it has run out. */
  excused?(): boolean;
}

const seconds = (ms: number): string => `${ms / 1000} s`;

/** Such as "ranks 1, 3 have not joined; rank 2 has not finished writing". */
function describeLate(late: ReturnType<Wait<unknown>['late']>): string {
  return [...new Set(late.map(([, phase]) => phase))]
    .map((phase) => {
      const ranks = late.filter((entry) => entry[1] === phase).map(([rank]) => rank);
      if (ranks.length === 1) return `rank ${ranks[0]} has not ${phase}`;
      const more = ranks.length > 10 ? ` and ${ranks.length - 10} more` : '';
      return `ranks ${ranks.slice(0, 10).join(', ')}${more} have not ${phase}`;
    })
    .join('; ');
}

/** This process's notice, those that it reads, and waiting for them with a deadline. */
export class Board {
  readonly setup: ClusterSetup;
  /** Call `publish` after changing it. */
  readonly own: Notice = { id: randomUUID(), rounds: {}, finished: 0 };
  /** The ranks whose notices this process reads. */
  readonly peers: readonly number[];
  /** Each is called when anything may have changed. */
  readonly observers = new Set<() => void>();
  readonly #coordinator: Coordinator;
  readonly #notices = new Map<number, Notice>();
  /** Once the processes know each other, no other notice counts. */
  readonly #ids = new Map<number, string>();
  readonly #absences = new Map<number, string>();
  #isWatching = false;
  #isStale = true;
  #isSending = false;
  #isTelling = false;
  #isStopped = false;
  #sentAt = performance.now();
  #renewedAt = performance.now();
  #trouble: Error | undefined;
  readonly #heartbeat: NodeJS.Timeout;

  constructor(coordinator: Coordinator, setup: ClusterSetup) {
    this.#coordinator = coordinator;
    this.setup = setup;
    this.peers = this.isPrimary
      ? setup.ranks.filter((rank) => rank !== setup.rank)
      : [setup.primary];
    this.#heartbeat = setInterval(
      () => {
        void this.#send();
        this.#tell();
      },
      Math.min(setup.leaseMs / 5, 5000),
    );
  }

  get isPrimary(): boolean {
    return this.setup.rank === this.setup.primary;
  }

  /** The last that it has said, even if it is gone. */
  noticeOf(rank: number): Notice | undefined {
    return this.#notices.get(rank);
  }

  isPresent(rank: number): boolean {
    return this.#notices.has(rank) && !this.#absences.has(rank);
  }

  /** From now on, the peers are the processes whose notices are here. */
  fixPeers(): void {
    for (const [rank, { id }] of this.#notices) this.#ids.set(rank, id);
  }

  publish(): void {
    this.#isStale = true;
    queueMicrotask(() => this.#isStale && void this.#send());
    this.#tell();
  }

  /** Until the coordinator has the notice, or that has failed. */
  async flush(): Promise<void> {
    await this.until({
      test: () => (this.#isStale || this.#isSending ? undefined : true),
      late: () => [],
    }).catch(() => {});
  }

  stop(): void {
    this.#isStopped = true;
    clearInterval(this.#heartbeat);
    this.#coordinator.close();
  }

  /** An error for this process, which says whose it first was. */
  errorOf({ code, message, rank }: Fault): CheckpointError {
    return new CheckpointError(
      code,
      rank === this.setup.rank ? message : `rank ${rank} reports: ${message}`,
    );
  }

  /** Fails at once if a rank that it waits for is gone. */
  until<T>(wait: Wait<T>): Promise<T> {
    const { ms = this.setup.timeoutMs } = wait;
    return new Promise<T>((resolve, reject) => {
      const look = (isOverdue = false): void => {
        try {
          const result = wait.test();
          if (result === undefined) this.#checkHope(wait, isOverdue ? ms : undefined);
          if (result === undefined) return;
          resolve(result);
        } catch (error) {
          reject(error);
        }
        clearTimeout(timer);
        this.observers.delete(look);
      };
      const timer = setTimeout(() => (wait.excused?.() ? timer.refresh() : look(true)), ms);
      this.observers.add(look);
      look();
    });
  }

  #checkHope(wait: Wait<unknown>, overdueMs: number | undefined): void {
    if (this.#trouble instanceof CheckpointError) throw this.#trouble;
    const isCutOff =
      this.#trouble &&
      (overdueMs !== undefined || performance.now() - this.#sentAt > this.setup.leaseMs);
    if (isCutOff) {
      throw new CheckpointError(
        'TIMEOUT',
        `the coordinator, ${this.#coordinator.name}, has not answered for ${seconds(Math.round(performance.now() - this.#sentAt))}: ${this.#trouble?.message}`,
      );
    }
    if (overdueMs === undefined && (this.#absences.size === 0 || this.#ids.size === 0)) return;
    const late = wait.late();
    const gone = this.#ids.size > 0 && late.find(([rank]) => this.#absences.has(rank));
    if (gone)
      throw new CheckpointError(
        'TIMEOUT',
        `${describeLate([gone])}, and ${this.#absences.get(gone[0])}`,
      );
    if (overdueMs !== undefined)
      throw new CheckpointError(
        'TIMEOUT',
        `after ${seconds(overdueMs)}, ${describeLate(late)}; the option timeoutMs of joinCluster() sets that deadline`,
      );
  }

  #hear(rank: number, text: string | undefined): void {
    const notice = text === undefined ? undefined : parseNotice(text);
    if (notice === undefined) {
      this.#absences.set(
        rank,
        `has been silent for ${seconds(this.setup.leaseMs)}, so it is taken for dead`,
      );
    } else if ((this.#ids.get(rank) ?? notice.id) !== notice.id) {
      this.#absences.set(rank, `another process has taken its place at ${this.#coordinator.name}`);
    } else {
      this.#notices.set(rank, notice);
      if (notice.left) this.#absences.set(rank, 'has left the cluster');
      else this.#absences.delete(rank);
    }
    this.#tell();
  }

  /** Once for any number of changes. */
  #tell(): void {
    if (this.#isTelling) return;
    this.#isTelling = true;
    setImmediate(() => {
      this.#isTelling = false;
      for (const observer of [...this.observers]) if (this.observers.has(observer)) observer();
    });
  }

  /** What is left of an earlier job must not overwrite the notices of the one that replaced it. */
  get #isSuperseded(): boolean {
    return (
      this.#ids.size > 0 &&
      this.peers.every((rank) => this.#absences.get(rank)?.startsWith('another'))
    );
  }

  async #send(): Promise<void> {
    if (this.#isSending || this.#isStopped) return;
    this.#isSending = true;
    try {
      if (!this.#isWatching)
        await this.#coordinator.watch(this.peers, (rank, text) => this.#hear(rank, text));
      this.#isWatching = true;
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
      this.#trouble = undefined;
    } catch (error) {
      this.#trouble = error as Error;
      this.#isStale = true;
      setTimeout(() => void this.#send(), RETRY_MS);
    }
    this.#isSending = false;
    this.#tell();
  }
}
