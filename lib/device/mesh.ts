import { CheckpointError, invalidArgument } from '../base/error.js';
import { anInteger, checkArgument } from '../base/options.js';
import { elementCount } from '../base/shape.js';
import { Device } from './device.js';
import { type AxisSpec, Sharding } from './sharding.js';

function entriesOf(name: string, object: unknown): [string, unknown][] {
  if (typeof object !== 'object' || object === null || Array.isArray(object)) {
    throw invalidArgument(name, 'an object such as { data: 2 }', object);
  }
  return Object.entries(object);
}

/**
 * Devices on a grid with named axes, in row-major order.
 *
 * @example
 * const mesh = new Mesh(cpuDevices(4), { data: 2, model: 2 });
 */
export class Mesh {
  readonly devices: readonly Device[];
  /** The size of each axis. */
  readonly axes: Readonly<Record<string, number>>;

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
   */
  sharding(...spec: readonly AxisSpec[]): Sharding {
    return new Sharding(this, spec, 'device');
  }

  /** The sub-mesh at one position along some axes, which keep their names with a size of 1. */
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

/** A tensor whole on one device. */
export function shardingOn(device: Device): Sharding {
  return new Mesh([device], { device: 1 }).sharding();
}
