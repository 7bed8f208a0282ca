import { isAbsolute } from 'node:path';
import { pathToFileURL } from 'node:url';
import { CheckpointError, callerError, invalidArgument } from '../../base/error.js';
import { formatSpec } from '../../base/shape.js';
import { Device } from '../../device/device.js';
import { DeviceTensor } from '../../device/device-tensor.js';
import { Dispatcher } from '../../device/dispatcher.js';
import { Mesh } from '../../device/mesh.js';
import type { Request } from '../../device/worker-protocol.js';
import { type FlatTree, flatten } from '../flatten.js';
import { unflatten } from '../unflatten.js';

function urlOf(module: string | URL): string {
  if (module instanceof URL) return module.href;
  if (typeof module === 'string' && /^(file|data):/.test(module)) return module;
  if (typeof module === 'string' && isAbsolute(module)) return pathToFileURL(module).href;
  throw invalidArgument(
    'The module',
    "a URL or an absolute path, such as new URL('./step.js', import.meta.url)",
    module,
  );
}

/** Of a cluster's devices, only this process's take part. */
function ownDevices(devices: readonly Device[]): Device[] {
  return devices.filter(({ isRemote }) => !isRemote).map((device) => device.local ?? device);
}

/** A private copy of the arguments, with a stand-in for the device's shard of each device tensor. */
function argumentsFor(
  device: Device,
  flat: FlatTree,
): Pick<Request, 'args' | 'shards'> & { memories: number[] } {
  const shards: Request['shards'][number][] = [];
  const memories: number[] = [];
  const args = unflatten(flat, {
    array({ index }) {
      const leaf = flat.objects[index];
      if (!(leaf instanceof DeviceTensor)) return leaf;
      const shard = leaf.nativeShards()[ownDevices(leaf.sharding.mesh.devices).indexOf(device)];
      if (shard === undefined)
        throw new Error(`the tensor of ${formatSpec(leaf)} has no shard there`);
      if (leaf.memoryKind === 'disk')
        throw new Error(`the tensor of ${formatSpec(leaf)} is on disk`);
      memories.push(shard.memory as number);
      shards.push({ dtype: leaf.dtype, shape: shard.shape, start: shard.start });
      return shards.at(-1);
    },
  }) as unknown[];
  return structuredClone({ args, shards, memories });
}

/** Replicas that are one array would have the function applied to it several times at once. */
function checkNotShared({ objects }: FlatTree, devices: readonly Device[]): void {
  for (const leaf of objects.filter((object) => object instanceof DeviceTensor)) {
    const views = leaf.existingViews();
    const holders = ownDevices(leaf.sharding.mesh.devices);
    if (views.length < holders.length) continue;
    const used = views.filter(
      ({ byteLength }, i) => byteLength > 0 && devices.includes(holders[i]),
    );
    if (
      used.some((view, i) =>
        used
          .slice(0, i)
          .some((other) => other.buffer === view.buffer && other.byteOffset === view.byteOffset),
      )
    ) {
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `Replicas of the tensor of ${formatSpec(leaf)} are one array; give each device its own, or run on one of them`,
      );
    }
  }
}

/**
 * Calls a module's export on a device's worker thread, or on each device of a mesh. The function
 * gets the device's own shard of each device tensor, in place, as a `LocalShard`; other arguments
 * and the result are copied. Calls on different devices overlap, and on one device they keep their
 * order with each other, with `devicePut` and `deviceGet`, and with saves.
 *
 * @example
 * await runOn(mesh, new URL('./step.js', import.meta.url), 'scale', w, 0.5);
 */
export function runOn<Result = unknown>(
  device: Device,
  module: string | URL,
  exportName: string,
  ...args: unknown[]
): Promise<Result>;
export function runOn<Result = unknown>(
  mesh: Mesh,
  module: string | URL,
  exportName: string,
  ...args: unknown[]
): Promise<Result[]>;
export async function runOn(
  target: Device | Mesh,
  module: string | URL,
  exportName: string,
  ...args: unknown[]
): Promise<unknown> {
  if (!(target instanceof Device || target instanceof Mesh))
    throw invalidArgument('The target of runOn()', 'a device or a mesh', target);
  if (typeof exportName !== 'string')
    throw invalidArgument('The name of the export', 'a string', exportName);
  const url = urlOf(module);
  const flat = flatten(args, `Cannot pass the arguments of ${exportName}`);
  if (target instanceof Device && target.isRemote)
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${target.id} belongs to another process; call runOn() there`,
    );
  const devices = ownDevices(target instanceof Mesh ? target.devices : [target]);
  if (devices.some(({ platform }) => platform !== 'cpu')) {
    throw new CheckpointError(
      'UNSUPPORTED',
      `Cannot run ${exportName} on ${devices[0].id}: runOn() runs JavaScript, which only CPU devices can; ` +
        "use the framework's own kernels, or move the tensors with devicePut()",
    );
  }
  checkNotShared(flat, devices);
  // All are checked before any is started.
  const calls = devices.map((device) => {
    try {
      return argumentsFor(device, flat);
    } catch (error) {
      throw callerError(`Cannot run ${exportName} on ${device.id}`, error);
    }
  });
  const started = calls.map(({ memories, ...call }, i) =>
    Dispatcher.of(devices[i]).call({ module: url, exportName, ...call }, memories),
  );
  await Promise.allSettled(started);
  return target instanceof Mesh ? Promise.all(started) : started[0];
}
