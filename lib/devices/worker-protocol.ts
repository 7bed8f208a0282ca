import type { MessagePort } from 'node:worker_threads';
import type { DataOf, DType } from '../base/dtype.js';
import type { Shape } from '../base/shape.js';

/** A device's shard of a tensor, as a dispatched function gets it. `Data` is its dtype, or its array's class. */
export interface LocalShard<Data = ArrayBufferView> {
  /** The device's own memory. It is detached when the function has ended. */
  data: Data extends DType ? DataOf<Data> : Data;
  /** The type of the elements. */
  readonly dtype: [Data] extends [DType] ? Data : DType;
  /** The shape of the shard. */
  readonly shape: Shape;
  /** Where the shard starts in the whole tensor. */
  readonly start: Shape;
}

export interface Request {
  readonly token: number;
  /** A URL. */
  readonly module: string;
  readonly exportName: string;
  readonly args: readonly unknown[];
  /** The objects within `args` that are to get the memory that comes with the turn, in its order. */
  readonly shards: readonly Omit<LocalShard, 'data'>[];
  readonly cores: readonly number[];
}

export type Reply =
  { readonly result: unknown } | { readonly error: unknown; readonly loading: boolean };

/** Sent when a worker has nothing left to finish or to print, after so many replies. */
export interface Idle {
  readonly idleAfter: number;
}

export interface WorkerSetup {
  readonly port: MessagePort;
  /** Shared, so that a thread which cannot get to its event loop can read it. */
  readonly state: Int32Array;
}

/**
 * The indices in `state`. The first cell is 1 once the worker runs no more JavaScript, and the
 * second counts the requests that it has begun.
 */
export const EXITED = 0;
export const BEGUN = 1;
