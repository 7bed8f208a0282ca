// Functions that the tests dispatch to devices.
import { readFileSync } from 'node:fs';
import { configure, cpuDevices, exportSafetensors, save } from 'tensorkeep';
import { noise } from './values.js';

export const echo = (value) => value;

export function add({ data }, amount) {
  for (let i = 0; i < data.length; i++) data[i] += amount;
}

/** Returns only once `count` calls have arrived, so it shows that they run at the same time. */
export function meet(counter, count) {
  Atomics.add(counter, 0, 1);
  while (Atomics.load(counter, 0) < count) Atomics.wait(counter, 0, Atomics.load(counter, 0), 5);
}

export async function addLater(shard, amount) {
  await new Promise((resolve) => setTimeout(resolve, 50));
  add(shard, amount);
}

export function spin({ data }) {
  for (;;) data[0]++;
}

let kept;

export function keep({ data }) {
  kept = data;
}

export const lengthOfKept = () => kept.length;

export function fail() {
  throw new RangeError('on purpose');
}

export const die = () => process.exit(3);

export const dieLater = () => void setTimeout(fail, 1);

export const allowedCores = () =>
  /Cpus_allowed_list:\s*(\S+)/.exec(readFileSync('/proc/thread-self/status', 'utf8'))[1];

const coresAtLoad = process.platform === 'linux' && allowedCores();

export const allowedCoresAtLoad = () => coresAtLoad;

export const startSave = (path) => void save(path, new Uint8Array(3e7), { compression: 9 });

export const useDevices = () => cpuDevices(1);

export const configureThreads = (threads) => configure({ threads });

export async function saveWhenSet(flag, path) {
  while (Atomics.load(flag, 0) === 0) Atomics.wait(flag, 0, 0, 5);
  await save(path, { w: noise(16) }, { overwrite: true });
}

export async function exportWhenSet(flag, path) {
  while (Atomics.load(flag, 0) === 0) Atomics.wait(flag, 0, 0, 5);
  await exportSafetensors(path, { w: noise(16) });
}
