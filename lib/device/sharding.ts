import { CheckpointError, invalidArgument } from '../base/error.js';
import { checkArgument, oneOf } from '../base/options.js';
import { type Box, elementCount, type Shape } from '../base/shape.js';
import type { Backend, MemoryKind } from './backend.js';
import { memoryKinds } from './backend.js';
import type { Mesh } from './mesh.js';

/** The mesh axes that cut one dimension. Of several, the first changes slowest. */
export type AxisSpec = string | readonly string[] | null;

export function isAxisSpec(value: unknown): value is AxisSpec {
  return (
    value === null ||
    typeof value === 'string' ||
    (Array.isArray(value) && [...value].every((axis) => typeof axis === 'string'))
  );
}

/** A sharding as a checkpoint records it, without the devices. */
export interface ShardingInfo {
  readonly axes: Readonly<Record<string, number>>;
  readonly spec: readonly AxisSpec[];
}

/** How a tensor lies on a mesh. Make one with `mesh.sharding()`. */
export class Sharding {
  readonly mesh: Mesh;
  readonly spec: readonly AxisSpec[];
  readonly memoryKind: MemoryKind;
  /** @internal Equal for shardings that put the same parts on the same devices. */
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
