import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { CheckpointError } from '../lib/index.js';
import { pythonOf } from './peer-contenders.js';

/** A script in bench/peers that answers each line of JSON with a number of milliseconds. */
export interface PythonLoader {
  time(request: unknown): Promise<number>;
  close(): void;
}

/** Throws if the peer is not installed. */
export function startLoader(name: string, environment: string): PythonLoader {
  // This module runs from dist/bench/.
  const script = fileURLToPath(new URL(`../../bench/peers/load_${name}.py`, import.meta.url));
  const child = spawn(pythonOf(environment), ['-B', script], {
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  const replies = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  child.stdin.on('error', () => {}); // A peer that died is noticed by its silence.
  return {
    async time(request) {
      child.stdin.write(`${JSON.stringify(request)}\n`);
      const reply = await replies.next();
      if (reply.done) throw new CheckpointError('IO', `Python's ${name} ended without an answer`);
      return Number(reply.value);
    },
    close: () => child.kill(),
  };
}
