import type { Handle, ServiceFailure } from './binding.js';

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
  attachWorker(service: string, worker: number, onRequest: (request: number) => void): void;
  retireWorker(service: string, worker: number, why: ServiceFailure): void;
  hasWorker(service: string, worker: number): boolean;

  /** These two give nothing, or false, once the request has ended. */
  takeRequest(service: string, worker: number, request: number): RequestFields | undefined;
  /** From the request's input if it has one, or else to its output. */
  copyRequestBytes(service: string, request: number, offset: number, bytes: Uint8Array): boolean;
  answerRequest(
    service: string,
    request: number,
    answer: ServiceFailure | { texts: readonly string[]; numbers: readonly number[] },
  ): void;
  /** Sends a request to a service, and gives the texts of its reply. */
  ask(
    service: string,
    verb: string,
    texts: readonly string[],
    numbers: readonly number[],
  ): Handle<string[]>;
  /** For the whole process. The settings come back with each request to the service `s3`. */
  configureS3(settings: string, leaseMs: number): void;
}
