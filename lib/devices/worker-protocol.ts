import type { MessagePort } from 'node:worker_threads';
import type { DataOf, DType } from '../base/dtype.js';
import type { Box, Shape } from '../base/shape.js';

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
  /** The empty objects within `args` that become shards, in the order of the turn's memories. */
  readonly shards: readonly object[];
  /** The dtype of each shard. */
  readonly dtypes: readonly DType[];
  /** The number of each shard's box among `boxes`. */
  readonly boxOf: readonly number[];
  readonly boxes: readonly Box[];
  readonly cores: readonly number[];
}

export type Reply =
  { readonly result: unknown } | { readonly error: unknown; readonly loading: boolean };

/** A worker sends this when it has nothing left to finish or to print, after so many replies. It may be part of a reply. */
export interface Idle {
  readonly idleAfter: number;
}

export interface WorkerSetup {
  readonly port: MessagePort;
  /** The state is shared, so that a thread which cannot get to its event loop can read it. */
  readonly state: Int32Array;
}

/**
 * The indices in `state`. The first cell is 1 once the worker runs no more JavaScript, and the
 * second counts the requests that it has begun.
 */
export const EXITED = 0;
export const BEGUN = 1;
