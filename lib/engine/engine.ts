import { getSystemErrorName, types } from 'node:util';
import { CheckpointError } from '../base/error.js';
import type { Binding, Failure, Settings } from './binding.js';
import { loadAddon } from './load.js';
import { machineLimits } from './machine.js';

export const MIN_MEMORY_BUDGET = 16 * 2 ** 20;

/** How many operations use files at a time, as in native/scheduler/engine.cc. */
export const ACTIVE_JOBS = 16;

/** What to call when an operation's status has changed, by its handle. */
export const listeners = new Map<number, () => void>();

let binding: Binding | undefined;

function defaultSettings(): Settings {
  const { cores, memory } = machineLimits();
  return {
    threads: Math.min(cores, 32), // More would outrun any disk.
    cores: [],
    reserveBytes: 0,
    memoryBudget: Math.max(Math.floor(memory / 4), MIN_MEMORY_BUDGET),
  };
}

/** The addon, loaded on first use. */
export function engine(): Binding {
  if (binding === undefined) {
    const addon = loadAddon();
    addon.attach((operation) => listeners.get(operation)?.(), defaultSettings());
    binding = addon;
  }
  return binding;
}

/**
 * Whether the engine can safely use a view's memory while JavaScript runs. A resizable buffer gives
 * its pages back when it shrinks, whoever else holds them.
 */
export function canLend({ buffer }: ArrayBufferView): boolean {
  return engine().canPinBuffers
    ? !(buffer as ArrayBuffer).resizable
    : types.isSharedArrayBuffer(buffer);
}

/** What cannot wait for the event loop, since a blocked call may depend on it. */
export const whileBlocked = new Set<() => void>();

/** Saves that cannot end until the event loop has mapped their GPU buffers. */
export const awaitingEventLoop = new Set<number>();

/** Whether blocking until an operation is done could take for ever. It may follow any earlier one. */
export function needsEventLoop(operation = Infinity): boolean {
  return [...awaitingEventLoop].some((save) => save <= operation);
}

export function refuseToBlockOn(operation?: number): void {
  if (!needsEventLoop(operation)) return;
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    'This call would have to wait for a save of WebGPU tensors, and that needs the event loop; await the earlier save first',
  );
}

export function blockUntil(operation: number, until: 'released' | 'done'): void {
  if (until === 'done') refuseToBlockOn(operation);
  blockOnIndependent(operation, until);
}

/** For an operation that never waits for an earlier one, and so never for the event loop. */
export function blockOnIndependent(operation: number, until: 'released' | 'done'): void {
  while (!engine().block(operation, until, 50)) for (const look of whileBlocked) look();
}

/** Set on a device's worker thread, which holds that device's turn while it runs a function. */
export const thisThread = { servesDevice: false };

/** For what would wait for that turn to end. */
export function refuseOnDeviceThread(functionName: string): void {
  if (!thisThread.servesDevice) return;
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    `${functionName} cannot be called by a dispatched function or its module; give the function a module of its own`,
  );
}

/** `context` says what was being done, such as "Cannot save /runs/a". */
export function errorFromFailure(
  { code, message, errno }: Failure,
  context: string,
): CheckpointError {
  if (errno === 0) return new CheckpointError(code, `${context}: ${message}`);
  const name = getSystemErrorName(-errno);
  const cause = Object.assign(new Error(message), { code: name, errno: -errno });
  return new CheckpointError(code, `${context}: ${message} (${name})`, { cause });
}

/** Calls the addon, and turns what it throws into a CheckpointError. */
export function callEngine<T>(context: string, call: (addon: Binding) => T): T {
  const addon = engine();
  try {
    return call(addon);
  } catch (thrown) {
    throw typeof (thrown as Failure).errno === 'number'
      ? errorFromFailure(thrown as Failure, context)
      : thrown;
  }
}
