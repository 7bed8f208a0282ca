import { CheckpointError } from '../base/error.js';
import { anInteger, checkOptions, type Rule } from '../base/options.js';
import { cpuDevices, type Device, deviceInCluster } from '../device/device.js';
import { Mesh } from '../device/mesh.js';
import type { Sharding } from '../device/sharding.js';
import type { ClusterRequest } from '../engine/binding.js';
import type { Operation } from '../engine/operation.js';
import { failureOf } from '../engine/service.js';
import type { Link } from './link.js';
import { PerRank } from './per-rank.js';
import type { ClusterSetup } from './setup.js';

/** One process's part in one save. */
export interface SaveRound {
  readonly request: Omit<ClusterRequest, 'facts' | 'announcement'>;
  /** Call one of these. The second tells the others of a save that the engine never got. */
  follow(save: Operation<unknown>): void;
  giveUp(error: unknown): void;
}

/** The processes that save together. Get one from `joinCluster`. */
export class Cluster implements AsyncDisposable {
  readonly rank: number;
  /** The ranks that take part, in order. */
  readonly ranks: readonly number[];
  /** The rank that merges, publishes and prunes. */
  readonly primary: number;
  /** The devices of all processes, by rank. */
  readonly devices: readonly Device[];
  /** @internal */
  readonly link: Link;
  /** @internal */
  readonly counters: BigInt64Array;
  /** A row for each rank. */
  readonly #rows: Sharding;
  readonly #known: ReadonlySet<Device>;
  #savesBegun = 0;

  /** @internal `roster` has the ids of each rank's devices. */
  constructor(
    link: Link,
    setup: ClusterSetup,
    own: readonly Device[],
    roster: readonly string[][],
  ) {
    this.link = link;
    this.counters = setup.counters;
    this.rank = setup.rank;
    this.ranks = Object.freeze([...setup.ranks]);
    this.primary = setup.primary;
    let position = 0;
    this.devices = Object.freeze(
      this.ranks.flatMap((rank, i) =>
        roster[i].map((id, k) =>
          deviceInCluster(id, rank, position++, rank === this.rank ? own[k] : undefined),
        ),
      ),
    );
    const [cpu] = cpuDevices(1);
    const hosts = this.ranks.map((rank, i) =>
      deviceInCluster(cpu.id, rank, i, rank === this.rank ? cpu : undefined),
    );
    this.#rows = new Mesh(hosts, { rank: hosts.length }).sharding('rank');
    this.#known = new Set([...this.devices, ...hosts]);
  }

  /** How many processes take part. */
  get size(): number {
    return this.ranks.length;
  }

  get isPrimary(): boolean {
    return this.rank === this.primary;
  }

  /**
   * Declares a small tree that differs between processes, such as random state or a data position.
   * `maxBytes` (by default 16,384) is the room for it, and must be the same in all.
   */
  perRank<T>(value: T, options: { readonly maxBytes?: number } = {}): PerRank<T> {
    checkOptions('cluster.perRank()', options, { maxBytes: anInteger(256, 2 ** 30) });
    return new PerRank(value, {
      rank: this.rank,
      rows: this.#rows,
      maxBytes: options.maxBytes ?? 16_384,
    });
  }

  /** Resolves once every process has called it. */
  async barrier(): Promise<void> {
    await this.together('barrier()', async () => {});
  }

  /** Waits for this process's saves, and leaves. */
  close(): Promise<void> {
    return this.link.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal */
  has(device: Device): boolean {
    return this.#known.has(device);
  }

  /** @internal Each process does its work. If any fails, so do all. */
  async together<T>(call: string, work: () => Promise<T>): Promise<T> {
    const round = this.link.nextRound();
    const meet = (...texts: string[]): Promise<unknown> =>
      this.link.ask(`Cannot finish ${call}`, 'barrier', [round], [call, ...texts]);
    const result = await work().catch(async (error) => {
      const { code, message } = failureOf(error);
      await meet(code, message).catch(() => {});
      throw error;
    });
    await meet();
    return result;
  }

  /** @internal The primary's answer. The others block until it has given one. */
  followPrimary(call: string, answer: () => boolean): boolean {
    let isYes = false;
    try {
      isYes = this.isPrimary && answer();
    } finally {
      // Also if that threw, or the others would wait in vain.
      const [text] = this.link.askAndBlock(
        `Cannot finish ${call}`,
        'broadcast',
        [this.link.nextRound()],
        [call, String(isYes)],
      );
      isYes = text === 'true';
    }
    return isYes;
  }

  /** @internal Runs what leads to `beginSave`. If that throws first, the others' save fails too. */
  asOneSave<T>(work: () => T): T {
    const before = this.#savesBegun;
    try {
      return work();
    } catch (error) {
      if (this.#savesBegun === before && this.link.isOpen) this.beginSave().giveUp(error);
      throw error;
    }
  }

  /** @internal */
  beginSave(): SaveRound {
    const { link, isPrimary } = this;
    const number = link.nextRound();
    this.#savesBegun++;
    const giveUp = (error: unknown): void => {
      const { code, message } = failureOf(error);
      link.start(
        'Cannot give up a save',
        isPrimary ? 'failed' : 'withdraw',
        [number],
        [code, message],
      );
    };
    return {
      request: { service: link.service, number, isPrimary },
      // A save whose signal was aborted beforehand has ended already, and never reached the engine.
      follow: (save) =>
        save.outcome ? giveUp(new CheckpointError('ABORTED', 'it was aborted')) : link.follow(save),
      giveUp,
    };
  }
}

export const aCluster: Rule = [
  'a cluster, as from await joinCluster()',
  (value) => value instanceof Cluster,
];

/** {@link Cluster.asOneSave}, for options that have not been checked and may name no cluster. */
export function asOneSave<T>(options: { readonly cluster?: unknown }, work: () => T): T {
  return options?.cluster instanceof Cluster ? options.cluster.asOneSave(work) : work();
}
