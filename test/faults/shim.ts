import { execFileSync } from 'node:child_process';
import { mkdirSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { root } from '../support/child.js';

const shim = join(root, 'build-dev/inject.so');

export function buildShim() {
  mkdirSync(dirname(shim), { recursive: true });
  execFileSync('cc', ['-shared', '-fPIC', '-o', shim, join(root, 'test/faults/inject.c'), '-ldl']);
}

/** The environment of a child whose system calls go wrong as inject.c describes. */
export const faulty = (FAULT) => ({ LD_PRELOAD: shim, FAULT });
