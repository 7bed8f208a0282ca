import type { Failure } from './binding.js';

export type ServiceFailure = Omit<Failure, 'errno'>;

export interface RequestFields {
  readonly verb: string;
  readonly texts: readonly string[];
  readonly numbers: readonly number[];
  /** The size of the bytes that come with it, and of the room for bytes that go back. */
  readonly inputSize: number;
  readonly outputSize: number;
}

/** The part of the addon through which a worker thread serves the engine: native/system/service.h. */
export interface ServiceBinding {
  /** On the parent's thread. Requests wait for the worker from now on. */
  expectWorker(service: string): number;
  /** On the worker's thread, first of all: it is retired when that ends. */
  watchWorker(service: string, worker: number): void;
  attachWorker(service: string, worker: number, onRequest: (request: number) => void): void;
  retireWorker(service: string, worker: number, why: ServiceFailure): void;
  hasWorker(service: string, worker: number): boolean;

  /** These three give nothing, or false, once the request has ended. */
  takeRequest(service: string, worker: number, request: number): RequestFields | undefined;
  readInput(service: string, request: number, offset: number, into: Uint8Array): boolean;
  writeOutput(service: string, request: number, offset: number, from: Uint8Array): boolean;
  answerRequest(
    service: string,
    request: number,
    texts: readonly string[],
    numbers: readonly number[],
    bytes: Uint8Array | undefined,
  ): void;
  failRequest(service: string, request: number, failure: ServiceFailure): void;
}
