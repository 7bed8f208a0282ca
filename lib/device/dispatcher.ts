import {
  MessageChannel,
  type MessagePort,
  receiveMessageOnPort,
  type Worker,
} from 'node:worker_threads';
import { CheckpointError } from '../base/error.js';
import { describe } from '../base/text.js';
import { callEngine, engine, whileBlocked } from '../engine/engine.js';
import { runOperation } from '../engine/operation.js';
import { startWorker } from '../engine/service.js';
import type { Device } from './device.js';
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

  private constructor(device: Device) {
    this.#device = device;
    whileBlocked.add(() => this.#checkWorkerAlive());
  }

  /** Takes its place in the device's order at once. `request` must be the dispatcher's to keep. */
  call(request: Omit<Request, 'token' | 'cores'>, memories: readonly number[]): Promise<unknown> {
    const context = `Cannot run ${request.exportName} on ${this.#device.id}`;
    const running = this.#running ?? this.#start();
    const { token, handle } = callEngine(context, (addon) =>
      addon.reserveTurn(this.#device.localId, memories, running.worker.threadId),
    );
    const turnEnded = runOperation({ context }, () => handle);
    const answered = new Promise((resolve, reject) => {
      const call = { request: { ...request, token, cores: this.#device.cores }, resolve, reject };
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

  #answer(running: Running, reply: Reply | Idle): void {
    if ('idleAfter' in reply) {
      if (reply.idleAfter === running.answered && this.#calls.length === 0) running.worker.unref();
      return;
    }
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
      engine().endTurn(lost.request.token);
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
