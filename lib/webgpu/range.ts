import { CheckpointError } from '../base/error.js';
import type { Memory, Readback } from '../tree/sharded.js';
import { type GpuBuffer, roundDown, roundUp, usage, WORD } from './api.js';

/** A RangeQueue reads and writes the ranges of one GPUDevice. */
export interface RangeQueue {
  read(ranges: readonly BufferRange[], onLoss: () => void): Readback;
  write(writes: readonly (readonly [BufferRange, ArrayBufferView])[]): Promise<void>;
}

interface RangeFacts {
  readonly buffer: GpuBuffer;
  readonly offset: number;
  /** The number of bytes that the range takes in the buffer. */
  readonly size: number;
  /** Whether each word stands for one bool. */
  readonly wideBools?: boolean;
  /** Set if the buffer was allocated for this range alone. */
  readonly own?: { readonly allocated: Promise<void>; free(): void };
}

/** A BufferRange is one shard's bytes in a GPUBuffer. */
export class BufferRange implements Memory {
  readonly queue: RangeQueue;
  readonly facts: RangeFacts;
  /** The whole words that hold it. */
  readonly start: number;
  readonly end: number;

  constructor(queue: RangeQueue, facts: RangeFacts) {
    this.queue = queue;
    this.facts = facts;
    this.start = roundDown(facts.offset, WORD);
    this.end = facts.size === 0 ? this.start : roundUp(facts.offset + facts.size, WORD);
  }

  get range(): RangeFacts {
    return this.facts;
  }

  /** What holds `size` of the shard's bytes as they are on the host, from `offset` on. */
  part(offset: number, size: number): BufferRange {
    const { facts } = this;
    const scale = facts.wideBools ? WORD : 1;
    if (scale * size === facts.size) return this;
    return new BufferRange(this.queue, {
      ...facts,
      offset: facts.offset + scale * offset,
      size: scale * size,
    });
  }

  /** Whether its first or last word also holds bytes that are someone else's. */
  get sharesWords(): boolean {
    return !this.facts.own && this.end - this.start > this.facts.size;
  }

  check(use: 'read' | 'write'): void {
    const { buffer } = this.facts;
    const needed =
      use === 'read'
        ? (['COPY_SRC'] as const)
        : this.sharesWords
          ? (['COPY_DST', 'COPY_SRC'] as const)
          : (['COPY_DST'] as const);
    const missing = needed.find((flag) => (buffer.usage & usage[flag]) === 0);
    if (missing)
      throw new CheckpointError(
        'INVALID_ARGUMENT',
        `Its GPUBuffer must be created with GPUBufferUsage.${missing}`,
      );
    if (buffer.mapState !== 'unmapped')
      throw new CheckpointError('INVALID_ARGUMENT', 'Its GPUBuffer is mapped; unmap it first');
  }

  free(): void {
    this.facts.own?.free();
  }
}
