import { CheckpointError } from '../base/error.js';
import { type GpuMemory, type Readback, readFromGpus } from '../device/gpu-queue.js';
import type { Saved } from '../engine/binding.js';
import { awaitingEventLoop, engine } from '../engine/engine.js';
import type { Operation } from '../engine/operation.js';
import { failureOf } from '../engine/service.js';

/** The tensors of one save that are on GPU queues, from their copies to the save's end. */
export class GpuSources {
  #readback: Readback | undefined;
  #save: Operation<Saved> | undefined;
  #handle: number | undefined;

  /** Submits the copies. */
  constructor(memories: readonly GpuMemory[]) {
    this.#readback = readFromGpus(memories, () => this.#beforeLoss());
  }

  /** Hands the mapped ranges to the engine as soon as there are any. */
  feed(save: Operation<Saved>): void {
    const { handle } = save;
    if (handle === undefined) return;
    this.#save = save;
    this.#handle = handle;
    awaitingEventLoop.add(handle);
    this.#readback?.views.then(
      (views) => awaitingEventLoop.delete(handle) && engine().supply(handle, views),
      (error) => this.#fail(handle, error),
    );
  }

  /** Call once the save has ended, or could not start. */
  end(): void {
    if (this.#handle !== undefined) awaitingEventLoop.delete(this.#handle);
    this.#readback?.release();
    this.#readback = undefined;
    this.#save = undefined;
  }

  #fail(handle: number, error: unknown): void {
    const { code, message } = failureOf(error);
    if (awaitingEventLoop.delete(handle)) engine().supply(handle, code, message);
  }

  /** What has been mapped is saved whole; what has not, fails. */
  #beforeLoss(): void {
    if (this.#handle === undefined) return;
    if (awaitingEventLoop.has(this.#handle))
      this.#fail(
        this.#handle,
        new CheckpointError('IO', 'the WebGPU device was destroyed before its tensors were read'),
      );
    else this.#save?.blockUntilDone();
  }
}
