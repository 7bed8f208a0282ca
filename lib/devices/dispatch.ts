// Runs a function on the worker thread of each device of a mesh.

import { isAbsolute } from 'node:path';
import { pathToFileURL } from 'node:url';
import {
  MessageChannel,
  type MessagePort,
  receiveMessageOnPort,
  type Worker,
} from 'node:worker_threads';
import { traced } from '../base/diagnostics.js';
import { CheckpointError, callerError, invalidArgument } from '../base/error.js';
import { memoize } from '../base/group.js';
import { type Box, formatSpec } from '../base/shape.js';
import { describe } from '../base/text.js';
import { callEngine, engine, whileBlocked } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import type { Held } from '../engine/records.js';
import { startWorker } from '../engine/service.js';
import { type FlatTree, flatten, unflatten } from '../tree/flatten.js';
import { Device } from './device.js';
import { DeviceTensor } from './device-tensor.js';
import { Mesh } from './mesh.js';
import {
  BEGUN,
  EXITED,
  type Idle,
  type Reply,
  type Request,
  type WorkerSetup,
} from './worker-protocol.js';

interface Call {
  readonly request: Request;
  readonly resolve: (result: unknown) => void;
  readonly reject: (error: CheckpointError) => void;
}

interface Running {
  readonly worker: Worker;
  readonly port: MessagePort;
  readonly state: Int32Array;
  readonly startedAt: number;
  answered: number;
  uncaught?: Error;
}

/** A worker that fails to start says so only on the event loop, which may be blocked. */
const START_TIMEOUT_MS = 60_000;

const dispatchers = new Map<Device, Dispatcher>();

/** Runs calls on one device's worker thread, and replaces that if it dies. */
export class Dispatcher {
  readonly #device: Device;
  /** Oldest first. */
  readonly #calls: Call[] = [];
  #running: Running | undefined;

  static of(device: Device): Dispatcher {
    const dispatcher = dispatchers.get(device) ?? new Dispatcher(device);
    dispatchers.set(device, dispatcher);
    return dispatcher;
  }

  static isAnyBusy(): boolean {
    return [...dispatchers.values()].some((dispatcher) => dispatcher.#calls.length > 0);
  }

  private constructor(device: Device) {
    this.#device = device;
    whileBlocked.add(() => this.#checkWorkerAlive());
  }

  /** Takes its place in the device's order at once. `request` must be the dispatcher's to keep. */
  call(
    request: Omit<Request, 'token' | 'cores'>,
    memories: readonly Held<'memory'>[],
  ): Promise<unknown> {
    const context = `Cannot run ${request.exportName} on ${this.#device.id}`;
    const running = this.#running ?? this.#start();
    const { token, handle } = callEngine(context, (addon) =>
      addon.device.reserveTurn(this.#device.localId, memories, running.worker.threadId),
    );
    const turnEnded = runOperation({ context }, () => handle);
    const answered = new Promise((resolve, reject) => {
      const call = { request: { token, cores: this.#device.cores, ...request }, resolve, reject };
      this.#calls.push(call);
      running.worker.ref();
      running.port.postMessage(call.request);
    });
    return Promise.all([answered, turnEnded]).then(([result]) => result);
  }

  #start(): Running {
    const { port1: port, port2 } = new MessageChannel();
    const workerData: WorkerSetup = {
      port: port2,
      state: new Int32Array(new SharedArrayBuffer(8)),
    };
    const worker = startWorker(new URL('worker.js', import.meta.url), {
      workerData,
      transferList: [port2],
    });
    const running: Running = {
      worker,
      port,
      state: workerData.state,
      startedAt: performance.now(),
      answered: 0,
    };
    port.on('message', (reply) => this.#answer(running, reply)).unref();
    worker.on('error', (error) => {
      running.uncaught = error;
    });
    worker.on('exit', () => this.#replaceWorker(running));
    this.#running = running;
    return running;
  }

  #answer(running: Running, reply: Idle | (Reply & Partial<Idle>)): void {
    if ('result' in reply || 'error' in reply) this.#settle(running, reply);
    if (reply.idleAfter === running.answered && this.#calls.length === 0) running.worker.unref();
  }

  #settle(running: Running, reply: Reply): void {
    running.answered++;
    const { request, resolve, reject } = this.#calls.shift() as Call;
    if ('result' in reply) {
      resolve(reply.result);
      return;
    }
    const reason = reply.error instanceof Error ? reply.error.message : describe(reply.error);
    const message = `${request.exportName} failed on ${this.#device.id}: ${reason}`;
    reject(
      new CheckpointError(reply.loading ? 'INVALID_ARGUMENT' : 'ABORTED', message, {
        cause: reply.error,
      }),
    );
  }

  /** A blocked save may be waiting behind the calls of a dead worker. */
  #checkWorkerAlive(): void {
    const running = this.#running;
    if (running === undefined) return;
    const neverStarted =
      Atomics.load(running.state, BEGUN) === 0 &&
      performance.now() - running.startedAt > START_TIMEOUT_MS;
    if (neverStarted) void running.worker.terminate();
    if (neverStarted || Atomics.load(running.state, EXITED) === 1) this.#replaceWorker(running);
  }

  #replaceWorker(dead: Running): void {
    if (this.#running !== dead) return;
    this.#running = undefined;
    for (let last = receiveMessageOnPort(dead.port); last; last = receiveMessageOnPort(dead.port))
      this.#answer(dead, last.message);
    dead.port.close();

    // Calls that it had not begun go to a new worker; but one that begins none must cost a call.
    const begun = Atomics.load(dead.state, BEGUN);
    const lost = begun > dead.answered || begun === 0 ? this.#calls.shift() : undefined;
    if (lost) {
      engine().device.endTurn(lost.request.token);
      const message = `${lost.request.exportName} failed on ${this.#device.id}: its worker thread died`;
      lost.reject(
        new CheckpointError(
          'ABORTED',
          dead.uncaught
            ? `${message} of an uncaught exception, which an earlier call may have left behind: ${dead.uncaught.message}`
            : message,
          { cause: dead.uncaught },
        ),
      );
    }
    if (this.#calls.length === 0) return;
    const { port } = this.#start();
    for (const { request } of this.#calls) port.postMessage(request);
  }
}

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

/** The devices that take part: in a cluster, only this process's. */
function ownDevices(devices: readonly Device[]): Device[] {
  return devices.filter(({ isRemote }) => !isRemote).map((device) => device.local ?? device);
}

/** A private copy of the arguments, with an empty object in place of each device tensor. */
function copyArguments({ tree, objects }: FlatTree): Pick<Request, 'args' | 'shards'> {
  const shards: object[] = [];
  const args = unflatten(tree, {
    array(row) {
      const leaf = objects[tree.indices[row]];
      return leaf instanceof DeviceTensor ? shards[shards.push({}) - 1] : leaf;
    },
  }) as unknown[];
  return structuredClone({ args, shards });
}

/** A device's shard of each tensor. Throws a plain error if one cannot be used there. */
function shardsOn(
  device: Device,
  tensors: readonly DeviceTensor[],
): Pick<Request, 'boxes' | 'boxOf'> & { memories: Held<'memory'>[] } {
  const slotIn = memoize((mesh: Mesh) =>
    mesh.devices.findIndex((one) => (one.local ?? one) === device),
  );
  const boxes: Box[] = [];
  // Tensors of one shape and sharding share their boxes, so few have to be sent.
  const numberOf = memoize((box: Box) => boxes.push(box) - 1);
  const boxOf: number[] = [];
  const memories = tensors.map((tensor) => {
    const { sharding, memoryKind } = tensor;
    const slot = slotIn(sharding.mesh);
    const memory = tensor.handleAt(slot);
    if (memory === undefined)
      throw new Error(`the tensor of ${formatSpec(tensor)} has no shard there`);
    if (memoryKind === 'disk') throw new Error(`the tensor of ${formatSpec(tensor)} is on disk`);
    boxOf.push(numberOf(tensor.boxes[slot]));
    return memory;
  });
  return { boxes, boxOf, memories };
}

/** Replicas that are one array would have the function applied to it several times at once. */
function checkNotShared(tensors: readonly DeviceTensor[], devices: readonly Device[]): void {
  for (const leaf of tensors) {
    const views = leaf.existingViews();
    if (views.length === 0) continue;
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
 * Calls a module's export on a device's worker thread, and resolves to its result. For a mesh it
 * calls the export on each device, and resolves to one result for each. In place of each device
 * tensor, the function gets that device's shard as a {@link LocalShard}, without a copy. Other
 * arguments and the result are cloned.
 *
 * Calls on different devices overlap. On one device they keep their order with each other, with
 * `devicePut` and `deviceGet`, and with saves.
 *
 * @param module The module's URL or absolute path, such as `new URL('./step.js', import.meta.url)`.
 * @throws `INVALID_ARGUMENT` The module exports no such function, or a tensor has no shard on the
 *   device.
 * @throws `ABORTED` The function has thrown, or its worker has died.
 * @example
 * import { writeFileSync } from 'node:fs';
 * import { resolve } from 'node:path';
 *
 * writeFileSync('step.mjs', 'export const sum = ({ data }) => data.reduce((a, b) => a + b);');
 * const mesh = new Mesh(cpuDevices(2), { data: 2 });
 * const w = await devicePut(Float32Array.of(1, 2, 3, 4), mesh.sharding('data'));
 * await runOn(mesh, resolve('step.mjs'), 'sum', w); // => [3, 7]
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
export function runOn(
  target: Device | Mesh,
  module: string | URL,
  exportName: string,
  ...args: unknown[]
): Promise<unknown> {
  return traced(async () => {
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
    const tensors = flat.objects.filter((object) => object instanceof DeviceTensor);
    checkNotShared(tensors, devices);
    const dtypes = tensors.map(({ dtype }) => dtype);
    let copy: ReturnType<typeof copyArguments> | undefined;
    // All are checked before any is started.
    const calls = devices.map((device) => {
      try {
        copy ??= copyArguments(flat);
        return { module: url, exportName, ...copy, dtypes, ...shardsOn(device, tensors) };
      } catch (error) {
        throw callerError(`Cannot run ${exportName} on ${device.id}`, error);
      }
    });
    const started = calls.map(({ memories, ...request }, i) =>
      Dispatcher.of(devices[i]).call(request, memories),
    );
    await Promise.allSettled(started);
    return target instanceof Mesh ? Promise.all(started) : started[0];
  });
}
