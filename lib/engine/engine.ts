import { types } from 'node:util';
import { threadId } from 'node:worker_threads';
import { CheckpointError, withoutFrames } from '../base/error.js';
import type { Binding, Failure, Milestone, Settings } from './binding.js';
import { loadAddon } from './load.js';
import { machineLimits } from './machine.js';
import { describeErrno } from './system-error.js';

/** What to call when an operation's status has changed, by its handle. */
export const listeners = new Map<number, () => void>();

let binding: Binding | undefined;

function defaultSettings({ minMemoryBudget }: Binding): Settings {
  const { cores, memory } = machineLimits();
  return {
    threads: Math.min(cores, 32), // More would outrun any disk.
    cores: [],
    reserveBytes: 0,
    memoryBudget: Math.max(Math.floor(memory / 4), minMemoryBudget),
  };
}

/** Loads the addon. A thread that wants an `exitFlag` calls this first of all. */
export function attach(exitFlag?: Int32Array): Binding {
  const addon = loadAddon();
  addon.attach(
    (operation) => listeners.get(operation)?.(),
    defaultSettings(addon),
    threadId,
    exitFlag,
  );
  binding = addon;
  return addon;
}

/** The addon, loaded on first use. */
export function engine(): Binding {
  return binding ?? attach();
}

export const fileNames = (): Binding['fileNames'] => engine().fileNames;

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

/** Throws `INVALID_ARGUMENT` if the engine finds that the operation waits for this very thread. */
export function blockUntil(operation: number, until: Milestone, context: string): void {
  while (!callEngine(context, (addon) => addon.block(operation, until, 50)))
    for (const look of whileBlocked) look();
}

/** Set on a device's worker thread, which holds that device's turn while it runs a function. */
export const thisThread = { servesDevice: false };

/** A dispatched function may not use devices itself: they belong to the thread that dispatches. */
export function refuseOnDeviceThread(functionName: string): void {
  if (!thisThread.servesDevice) return;
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    `${functionName} cannot be called by a dispatched function or its module; give the function a module of its own`,
  );
}

/** `context` says what was being done, such as "Cannot save /runs/a". It may be empty. */
export function errorFromFailure(
  { code, message, errno }: Failure,
  context: string,
): CheckpointError {
  const text = context === '' ? message : `${context}: ${message}`;
  if (errno === 0) return withoutFrames(new CheckpointError(code, text));
  const cause = withoutFrames(Object.assign(new Error(message), describeErrno(errno)));
  return withoutFrames(new CheckpointError(code, `${text} (${cause.code})`, { cause }));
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
