import { CheckpointError } from '../../base/error.js';
import { engine } from '../../engine/engine.js';
import type { Readback } from '../backend.js';
import { type GpuBuffer, type GpuDevice, MAP_MODE_READ, roundUp, WORD } from './api.js';
import { checked } from './errors.js';
import type { BufferRange } from './range.js';
import type { StagingPool } from './staging.js';

/** Smaller ranges share a staging buffer, since each mapping is a call into the driver. */
const SLAB_BYTES = 64 * 2 ** 20;

interface Slab {
  size: number;
  readonly ranges: { readonly range: BufferRange; readonly at: number; readonly index: number }[];
}

function pack(ranges: readonly BufferRange[]): Slab[] {
  // There is always one, so that even with no ranges a lost device is noticed.
  const slabs: Slab[] = [{ size: 0, ranges: [] }];
  ranges.forEach((range, index) => {
    const size = range.end - range.start;
    const last = slabs[slabs.length - 1];
    const at = roundUp(last.size, 16);
    if (last.size > 0 && at + size > SLAB_BYTES) {
      slabs.push({ size, ranges: [{ range, at: 0, index }] });
    } else {
      last.ranges.push({ range, at, index });
      last.size = at + size;
    }
  });
  return slabs;
}

function viewOf({ facts, start }: BufferRange, mapped: ArrayBuffer, at: number): Uint8Array {
  const view = new Uint8Array(mapped, facts.size === 0 ? 0 : at + facts.offset - start, facts.size);
  if (!facts.wideBools) return view;
  const narrow = new Uint8Array(facts.size / WORD);
  engine().cast({ from: 'uint32', to: 'bool' }, view, narrow);
  return narrow;
}

async function map(buffer: GpuBuffer): Promise<void> {
  try {
    await buffer.mapAsync(MAP_MODE_READ);
  } catch (cause) {
    throw new CheckpointError(
      'IO',
      `the WebGPU device is lost, or cannot map a buffer: ${(cause as Error).message}`,
      { cause },
    );
  }
}

/** Submits copies of the ranges to staging buffers, all in one command buffer, and maps those. */
export function readBack(
  device: GpuDevice,
  pool: StagingPool,
  ranges: readonly BufferRange[],
): Readback {
  const slabs = pack(ranges);
  const buffers: GpuBuffer[] = [];
  let state: 'mapping' | 'mapped' | 'failed' = 'mapping';
  let released = false;
  const giveBack = (): void => {
    if (released && state !== 'mapping')
      for (const buffer of buffers.splice(0)) pool.give(buffer, state === 'mapped');
  };
  const submit = (): Promise<void>[] => {
    const encoder = device.createCommandEncoder();
    for (const slab of slabs) {
      const buffer = pool.take(Math.max(slab.size, WORD));
      buffers.push(buffer);
      for (const {
        range: { facts, start, end },
        at,
      } of slab.ranges)
        if (end > start) encoder.copyBufferToBuffer(facts.buffer, start, buffer, at, end - start);
    }
    device.queue.submit([encoder.finish()]);
    return buffers.map(map);
  };
  const read = async (): Promise<Uint8Array[]> => {
    const [mappings, accepted] = checked(device, submit);
    for (const outcome of await Promise.allSettled([accepted, ...mappings]))
      if (outcome.status === 'rejected') throw outcome.reason;
    const views = new Array<Uint8Array>(ranges.length);
    slabs.forEach((slab, i) => {
      const mapped = buffers[i].getMappedRange();
      for (const { range, at, index } of slab.ranges) views[index] = viewOf(range, mapped, at);
    });
    return views;
  };
  const views = read();
  const settle = (outcome: typeof state) => (): void => {
    state = outcome;
    giveBack();
  };
  views.then(settle('mapped'), settle('failed'));
  return {
    views,
    release() {
      released = true;
      giveBack();
    },
  };
}
