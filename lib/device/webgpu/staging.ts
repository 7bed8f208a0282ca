import { formatBytes } from '../../base/text.js';
import { engine } from '../../engine/engine.js';
import { type GpuBuffer, type GpuDevice, usage } from './api.js';

const IDLE_MS = 10 * 60_000;

/** Mappable buffers, kept from save to save since a new one has to be allocated and cleared. */
export class StagingPool {
  /** By default, the engine's memory budget. */
  budget: number | undefined;
  /** In use or idle. */
  bytes = 0;
  peak = 0;
  readonly #device: GpuDevice;
  #idle: GpuBuffer[] = [];
  #timer: NodeJS.Timeout | undefined;
  #warned = false;

  constructor(device: GpuDevice) {
    this.#device = device;
  }

  /** Past the budget too: waiting for room would need the event loop, and refusing would lose a save. */
  take(size: number): GpuBuffer {
    const fitting = this.#idle.filter((buffer) => buffer.size >= size && buffer.size <= 2 * size);
    if (fitting.length > 0) {
      const best = fitting.reduce((a, b) => (b.size < a.size ? b : a));
      return this.#idle.splice(this.#idle.indexOf(best), 1)[0];
    }
    this.#trim(this.#budget() - size);
    this.bytes += size;
    this.peak = Math.max(this.peak, this.bytes);
    if (this.bytes > this.#budget()) this.#warn();
    return this.#device.createBuffer({
      label: 'tensorkeep staging',
      size,
      usage: usage.MAP_READ | usage.COPY_DST,
    });
  }

  /** One that has seen an error may be invalid, and is not used again. */
  give(buffer: GpuBuffer, isSound: boolean): void {
    if (!isSound) {
      this.#destroy(buffer);
      return;
    }
    buffer.unmap();
    this.#idle.push(buffer);
    this.#trim(this.#budget());
    this.#timer = (this.#timer?.refresh() ?? setTimeout(() => this.#trim(0), IDLE_MS)).unref();
  }

  /** Destroys all idle buffers, and lets go of the device. */
  clear(): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.#trim(0);
  }

  #budget(): number {
    return this.budget ?? engine().status().settings.memoryBudget;
  }

  #trim(most: number): void {
    while (this.bytes > most && this.#idle.length > 0)
      this.#destroy(this.#idle.shift() as GpuBuffer);
  }

  #destroy(buffer: GpuBuffer): void {
    this.bytes -= buffer.size;
    buffer.destroy();
  }

  #warn(): void {
    if (this.#warned) return;
    this.#warned = true;
    process.emitWarning(
      `Unfinished saves need more WebGPU staging than the budget of ${formatBytes(this.#budget())}. The rest is allocated for each save, and freed after it. ` +
        'Await earlier saves, or raise the stagingBudget of webgpuDevice().',
      { code: 'TENSORKEEP_GPU_STAGING' },
    );
  }
}
