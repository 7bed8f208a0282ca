import { SHARE_ENV, Worker, type WorkerOptions } from 'node:worker_threads';
import { CheckpointError } from '../base/error.js';
import { describe } from '../base/text.js';
import { callEngine, engine } from './engine.js';
import type { RequestFields, ServiceFailure } from './records.js';

/** What a native thread asks of a service. Its bytes can be reached until it is answered. */
export interface ServiceRequest extends Omit<RequestFields, 'isAborted'> {
  /** Aborted with the work that the request serves. The request is still to be answered. */
  readonly signal: AbortSignal;
  /**
   * The input, or else the memory for the output. It is the engine's own, so no socket may hold it
   * any longer when the request is answered.
   */
  bytes(): Uint8Array;
  /** Copies to the output, for a service that does not use `bytes`. */
  write(offset: number, bytes: Uint8Array): void;
}

export interface ServiceReply {
  readonly texts?: readonly string[];
  readonly numbers?: readonly number[];
}

/** Requests overlap. A CheckpointError that it throws keeps its code; any other error is `IO`. */
export type Serve = (request: ServiceRequest) => Promise<ServiceReply>;

export interface ServiceSetup {
  readonly name: string;
  readonly worker: number;
  readonly module: string;
  readonly data: unknown;
}

export function failureOf(error: unknown): ServiceFailure {
  return {
    code: error instanceof CheckpointError ? error.code : 'IO',
    message: error instanceof Error ? error.message : describe(error),
  };
}

export function startWorker(module: URL, options: WorkerOptions): Worker {
  // Through a data: URL, since a worker given a file refuses an inherited --input-type.
  const source = `import ${JSON.stringify(module.href)};`;
  return new Worker(new URL(`data:text/javascript,${encodeURIComponent(source)}`), options);
}

/**
 * A worker thread that serves native threads under a name, whatever this thread is doing. It never
 * keeps the process alive: the operation that waits for it does.
 */
export class ServiceWorker {
  readonly #name: string;
  readonly #number: number;
  #worker: Worker | undefined;

  /**
   * `module` is loaded on the new thread. Its default export is called with a copy of `data`, and
   * returns a {@link Serve} or a promise of one. If any of that fails, so do the requests.
   */
  constructor(name: string, module: URL, data?: unknown) {
    this.#name = name;
    this.#number = callEngine(`Cannot start ${name}`, (addon) => addon.service.expectWorker(name));
    const workerData: ServiceSetup = { name, worker: this.#number, module: module.href, data };
    try {
      this.#worker = startWorker(new URL('service-thread.js', import.meta.url), {
        workerData,
        env: SHARE_ENV,
        // Buffers that have passed through a socket are freed only when this space is full.
        resourceLimits: { maxYoungGenerationSizeMb: 6 },
      });
      this.#worker.on('error', (error) => this.#retire(failureOf(error)));
      this.#worker.on('exit', () => this.stop());
      this.#worker.unref();
    } catch (error) {
      this.#retire(failureOf(error));
    }
  }

  /** Whether it is starting or serving. Current also in a loop that never yields. */
  get alive(): boolean {
    return engine().service.hasWorker(this.#name, this.#number);
  }

  /** Ends the thread, and fails the requests that it has. */
  stop(): void {
    this.#retire({ code: 'IO', message: `the worker thread for ${this.#name} has ended` });
    void this.#worker?.terminate();
  }

  #retire(why: ServiceFailure): void {
    engine().service.retireWorker(this.#name, this.#number, why);
  }
}
