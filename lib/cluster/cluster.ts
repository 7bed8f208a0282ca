import { createHash } from 'node:crypto';
import { traced } from '../base/diagnostics.js';
import { CheckpointError } from '../base/error.js';
import { memoize } from '../base/group.js';
import { anInteger, checkOptions, limits } from '../base/options.js';
import { formatSpec } from '../base/shape.js';
import { describe, linesOf } from '../base/text.js';
import { ProcessGroup, type RoundItem, type SaveRound } from '../checkpoint/process-group.js';
import { cpuDevices, type Device, deviceInCluster } from '../devices/device.js';
import { Mesh, type Sharding } from '../devices/mesh.js';
import { failureOf } from '../engine/service.js';
import { TextParts } from '../format/json.js';
import type { Ledger } from '../run/ledger.js';
import type { Role } from '../run/role.js';
import type { MeshDevice, ShardLayout } from '../tree/sharded.js';
import { isContainer, type Value } from '../tree/table.js';
import type { Link } from './link.js';
import { PerRank } from './per-rank.js';
import { follower, primary } from './roles.js';
import type { ClusterSetup } from './setup.js';

interface Outline {
  readonly name: string;
  readonly text: Buffer[];
  readonly valuePaths: string[];
}

const outlines = new WeakMap<object, Outline>();

const digestOf = (text: string): string =>
  createHash('sha256').update(text, 'utf16le').digest('hex').slice(0, 12);

function outlineOf({ name, tree, plan: { options } }: RoundItem): Outline {
  const text = new TextParts("The tree's paths", limits.orbaxTreeBytes);
  const where = memoize((sharding: ShardLayout) => {
    const devices = sharding.isInCluster ? ` on the devices ${digestOf(sharding.key)}` : '';
    return `, sharded ${JSON.stringify(sharding.info)}${devices}`;
  });
  const valuePaths: string[] = [];
  const prefix = name === '' ? '' : `${name}: `;
  text.add(
    `${prefix}the options\t${JSON.stringify({ compress: options.compress, ...options.replicas })}\n`,
  );
  for (const [row, type] of tree.types.entries()) {
    const [path, index] = [prefix + tree.pathOf(row), tree.indices[row]];
    if (type.tag === 'value') valuePaths[index] = path;
    else if (type.tag === 'array')
      text.add(`${path}\t${formatSpec(type)}${type.sharding ? where(type.sharding) : ''}\n`);
    else if (type.tag === 'instance')
      text.add(`${path} (its class)\t${JSON.stringify(type.name)}\n`);
    else
      text.add(`${path}\t${isContainer(type) ? type.kind : `the same object as node ${index}`}\n`);
  }
  return { name, text: text.finish(), valuePaths };
}

function spell(value: Value): string {
  if (value instanceof Date) return `the date ${value.toJSON()}`;
  return (
    describe(value) +
    (typeof value === 'string' && value.length > 60 ? ` (${digestOf(value)})` : '')
  );
}

/**
 * The facts that the processes of a save must agree on: all but the tensors' values. Each line has
 * a path, a tab, and what is there. Only a digest travels, unless they disagree.
 */
function factsOf(path: string, items: readonly RoundItem[]): Buffer[] {
  const text = new TextParts("The tree's paths", limits.orbaxTreeBytes);
  text.add(`the path\t${JSON.stringify(path)}\n`);
  for (const item of items) {
    if (outlines.get(item.plan)?.name !== item.name) outlines.set(item.plan, outlineOf(item));
    const outline = outlines.get(item.plan) as Outline;
    text.addParts(outline.text);
    for (const [i, value] of item.tree.values.entries())
      text.add(`${outline.valuePaths[i]}\t${spell(value)}\n`);
  }
  return text.finish();
}

/** A Cluster is the processes that save together. Get one from {@link joinCluster}. */
export class Cluster extends ProcessGroup implements AsyncDisposable {
  /** This process's rank. */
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
  readonly #known: ReadonlySet<MeshDevice>;
  #savesBegun = 0;

  /** @internal `roster` has the ids of each rank's devices. */
  constructor(
    link: Link,
    setup: ClusterSetup,
    own: readonly Device[],
    roster: readonly string[][],
  ) {
    super();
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

  /** Whether this process is the primary. */
  get isPrimary(): boolean {
    return this.rank === this.primary;
  }

  /**
   * Declares a small tree that differs between processes, such as random state or a position in the
   * data. The trees may differ in structure too.
   */
  perRank<T>(
    value: T,
    options: {
      /** The room for each process's tree. It must be the same in all. By default 16,384. */
      readonly maxBytes?: number;
    } = {},
  ): PerRank<T> {
    checkOptions('cluster.perRank()', options, { maxBytes: anInteger(256, 2 ** 30) });
    return new PerRank(value, {
      rank: this.rank,
      rows: this.#rows,
      maxBytes: options.maxBytes ?? 16_384,
    });
  }

  /**
   * Resolves once every process has called it.
   *
   * @throws `TIMEOUT` A process is late or has died.
   */
  barrier(): Promise<void> {
    return traced(() => this.together('barrier()', async () => {}));
  }

  /** Waits for this process's saves, and leaves the cluster. */
  close(): Promise<void> {
    return this.link.close();
  }

  /** Closes the cluster at the end of an `await using` block. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal */
  has(device: MeshDevice): boolean {
    return this.#known.has(device);
  }

  /** @internal Each process does its work. If any fails, so do all. */
  async together<T>(call: string, work: () => Promise<T>): Promise<T> {
    const round = this.link.nextRound();
    const meet = (...texts: string[]): Promise<unknown> =>
      this.link.ask(`Cannot finish ${call}`, 'barrier', [round], [call, ...texts]);
    const result = await work().catch(async (error) => {
      const { code, message } = failureOf(error);
      const lines = error instanceof CheckpointError ? linesOf(message) : [message];
      await meet(code, ...lines).catch(() => {});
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

  /** @internal */
  roleIn(ledger: Ledger): Role {
    return this.isPrimary ? primary(this, ledger) : follower(this, ledger);
  }

  /** @internal */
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
      requestFor: (path, items, announcement) => ({
        ...{ service: link.service, number, isPrimary, announcement },
        facts: factsOf(path, items),
      }),
      // A save whose signal was aborted beforehand has ended already, and never reached the engine.
      follow: (save) =>
        save.outcome ? giveUp(new CheckpointError('ABORTED', 'it was aborted')) : link.follow(save),
      giveUp,
    };
  }
}
