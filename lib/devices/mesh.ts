// A Mesh arranges devices on a grid. A Sharding says how a tensor is cut over it.

import { CheckpointError, invalidArgument } from '../base/error.js';
import { anInteger, checkArgument, oneOf } from '../base/options.js';
import { type Box, elementCount, type Shape } from '../base/shape.js';
import { type AxisSpec, isAxisSpec, type ShardingInfo } from '../tree/sharded.js';
import { type Backend, Device, type MemoryKind, memoryKinds } from './device.js';

function entriesOf(name: string, object: unknown): [string, unknown][] {
  if (typeof object !== 'object' || object === null || Array.isArray(object)) {
    throw invalidArgument(name, 'an object such as { data: 2 }', object);
  }
  return Object.entries(object);
}

/**
 * A Mesh arranges devices on a grid with named axes, in row-major order.
 *
 * @example
 * const mesh = new Mesh(cpuDevices(4), { data: 2, model: 2 });
 * mesh.sharding(null, 'model').spec; // => [null, 'model']
 * mesh.select({ data: 1 }).devices.map(({ id }) => id); // => ['cpu:2', 'cpu:3']
 */
export class Mesh {
  /** The devices, in row-major order. */
  readonly devices: readonly Device[];
  /** The size of each axis. */
  readonly axes: Readonly<Record<string, number>>;

  /**
   * Makes a mesh of the devices. `axes` gives the size of each axis, outermost first.
   *
   * @throws `INVALID_ARGUMENT` The sizes do not multiply to the number of devices, or a device is
   *   given twice.
   */
  constructor(devices: readonly Device[], axes: Readonly<Record<string, number>>) {
    if (!Array.isArray(devices) || ![...devices].every((device) => device instanceof Device)) {
      throw invalidArgument(
        'The devices of a mesh',
        'an array of devices, as from cpuDevices()',
        devices,
      );
    }
    if (new Set(devices).size < devices.length) {
      const twice = devices.find((device, i) => devices.indexOf(device) < i);
      throw new CheckpointError('INVALID_ARGUMENT', `The mesh has ${twice.id} twice`);
    }
    const odd = devices.find(
      ({ platform, rank }) =>
        platform !== devices[0].platform ||
        (rank === undefined) !== (devices[0].rank === undefined),
    );
    if (odd) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `The devices of a mesh must be of one platform, and all or none from cluster.devices, but it has ${devices[0].id} and ${odd.id}`,
      );
    }
    for (const [name, size] of entriesOf('The axes of a mesh', axes)) {
      // An object lists keys that are numbers first, whatever order they were written in.
      if (/^\d*$/.test(name)) throw invalidArgument('The name of a mesh axis', 'a word', name);
      checkArgument(`The size of the mesh axis ${name}`, size, anInteger(1));
    }
    const size = elementCount(Object.values(axes));
    if (size !== devices.length) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `A mesh of ${JSON.stringify(axes)} needs ${size} devices, but got ${devices.length}`,
      );
    }
    this.devices = Object.freeze([...devices]);
    this.axes = Object.freeze({ ...axes });
    Object.freeze(this);
  }

  /**
   * Says, for each dimension of a tensor, which mesh axes cut it: one, several, or `null`. Later
   * dimensions are whole, and the tensor is replicated along the axes that are not named.
   *
   * @throws `INVALID_ARGUMENT` The mesh has no axis of that name.
   */
  sharding(...spec: readonly AxisSpec[]): Sharding {
    return new Sharding(this, spec, 'device');
  }

  /**
   * Gives the sub-mesh at one position along some axes, which keep their names with a size of 1.
   */
  select(position: Readonly<Record<string, number>>): Mesh {
    const entries = entriesOf('The position in a mesh', position);
    for (const [name, at] of entries)
      checkArgument(`The position along ${name}`, at, anInteger(0, this.sizeOf(name) - 1));
    const devices = this.devices.filter((_, i) =>
      entries.every(([name, at]) => this.coordinate(i, name) === at),
    );
    return new Mesh(devices, {
      ...this.axes,
      ...Object.fromEntries(entries.map(([name]) => [name, 1])),
    });
  }

  /** @internal */
  sizeOf(axis: string): number {
    if (Object.hasOwn(this.axes, axis)) return this.axes[axis];
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `The mesh has no axis ${JSON.stringify(axis)}; its axes are ${Object.keys(this.axes).join(', ')}`,
    );
  }

  /** @internal Where the i-th device is along an axis. */
  coordinate(i: number, axis: string): number {
    const later = Object.values(this.axes).slice(Object.keys(this.axes).indexOf(axis) + 1);
    return Math.floor(i / elementCount(later)) % this.axes[axis];
  }
}

/** Gives the sharding of a tensor that is whole on one device. */
export function shardingOn(device: Device): Sharding {
  return new Mesh([device], { device: 1 }).sharding();
}

/** A Sharding says how a tensor lies on a mesh. Make one with {@link Mesh.sharding}. */
export class Sharding {
  /** The mesh that holds the tensor. */
  readonly mesh: Mesh;
  /** The mesh axes that cut each dimension. */
  readonly spec: readonly AxisSpec[];
  /** The kind of memory for the shards. By default `'device'`. */
  readonly memoryKind: MemoryKind;
  /** @internal The key is equal for shardings that put the same parts on the same devices. */
  readonly key: string;
  readonly #boxes = new Map<string, readonly Box[]>();

  /** @internal */
  constructor(mesh: Mesh, spec: readonly AxisSpec[], memoryKind: MemoryKind) {
    for (const entry of spec) {
      if (!isAxisSpec(entry))
        throw invalidArgument(
          'Each entry of a sharding',
          'an axis name, an array of them, or null',
          entry,
        );
    }
    const used = spec.flatMap((entry) => entry ?? []);
    for (const [i, axis] of used.entries()) {
      mesh.sizeOf(axis);
      if (used.indexOf(axis) < i)
        throw new CheckpointError(
          'INVALID_ARGUMENT',
          `The sharding uses the mesh axis ${axis} twice`,
        );
    }
    this.mesh = mesh;
    this.spec = Object.freeze(
      spec.map((entry) => (Array.isArray(entry) ? Object.freeze([...entry]) : entry)),
    );
    this.memoryKind = memoryKind;
    this.key = JSON.stringify([mesh.devices.map(({ id }) => id), mesh.axes, spec]);
    Object.freeze(this);
  }

  /** Gives the same sharding in another kind of memory. */
  withMemoryKind(kind: MemoryKind): Sharding {
    checkArgument('The memory kind', kind, oneOf(...memoryKinds));
    if (!this.backend.memoryKinds.includes(kind)) {
      throw new CheckpointError(
        'UNSUPPORTED',
        `A ${this.backend.name} device has no memory of the kind '${kind}'; park tensors on cpuDevices()`,
      );
    }
    return new Sharding(this.mesh, this.spec, kind);
  }

  /** @internal */
  get info(): ShardingInfo {
    return { axes: this.mesh.axes, spec: this.spec };
  }

  /** @internal Whether its devices are from `cluster.devices`. */
  get isInCluster(): boolean {
    return this.mesh.devices[0].rank !== undefined;
  }

  /** @internal */
  get backend(): Backend {
    return this.mesh.devices[0].backend;
  }

  /** @internal Whether the host can use its memory in place. */
  get isAddressable(): boolean {
    if (this.memoryKind === 'disk') return false;
    return this.memoryKind !== 'device' || this.mesh.devices[0].platform === 'cpu';
  }

  /** @internal How many devices hold each shard. */
  get replicaCount(): number {
    return (
      this.mesh.devices.length /
      elementCount(this.spec.map((_, dimension) => this.partsOf(dimension)))
    );
  }

  /** @internal The places in the mesh that hold one of the replicas of every shard. */
  slotsOfReplica(replica: number): number[] {
    const cutting = this.spec.flatMap((entry) => entry ?? []);
    const others = Object.keys(this.mesh.axes).filter((axis) => !cutting.includes(axis));
    return [...this.mesh.devices.keys()].filter(
      (slot) => this.#positionAlong(others, slot) === replica,
    );
  }

  /** @internal Into how many parts a dimension is cut. */
  partsOf(dimension: number): number {
    return elementCount(this.#axesOf(dimension).map((axis) => this.mesh.axes[axis]));
  }

  /** @internal Each device's part of a tensor. Parts are of equal size, but for the last ones. */
  boxes(shape: Shape): readonly Box[] {
    const boxes = this.#boxes.get(String(shape)) ?? this.#cut(shape);
    this.#boxes.set(String(shape), boxes);
    return boxes;
  }

  #cut(shape: Shape): Box[] {
    if (this.spec.length > shape.length) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `the sharding ${JSON.stringify(this.spec)} is for ${this.spec.length} dimensions, but the tensor has ${shape.length}`,
      );
    }
    const { mesh } = this;
    const full = shape.map((length, dimension) => Math.ceil(length / this.partsOf(dimension)));
    return mesh.devices.map((_, i) => {
      const start = shape.map((length, dimension) => {
        const part = this.#positionAlong(this.#axesOf(dimension), i);
        return Math.min(part * full[dimension], length);
      });
      return {
        start,
        shape: shape.map((length, dimension) =>
          Math.min(full[dimension], length - start[dimension]),
        ),
      };
    });
  }

  #positionAlong(axes: readonly string[], slot: number): number {
    const { mesh } = this;
    return axes.reduce((sum, axis) => sum * mesh.axes[axis] + mesh.coordinate(slot, axis), 0);
  }

  #axesOf(dimension: number): readonly string[] {
    return [this.spec[dimension] ?? []].flat();
  }
}
