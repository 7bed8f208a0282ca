import { execFileSync } from 'node:child_process';
import { mkdirSync, renameSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { root } from '../support/child.js';

const shim = join(root, 'build-dev/inject.so');

export function buildShim() {
  mkdirSync(dirname(shim), { recursive: true });
  // Another test file may be using it.
  const built = `${shim}.${process.pid}`;
  execFileSync('cc', ['-shared', '-fPIC', '-o', built, join(root, 'test/faults/inject.c'), '-ldl']);
  renameSync(built, shim);
}

/** The environment of a child whose system calls go wrong as inject.c describes. */
export const faulty = (FAULT) => ({ LD_PRELOAD: shim, FAULT });
