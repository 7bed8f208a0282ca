import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { slicesOf } from '../lib/base/dtype.js';
import { thisPackage } from '../lib/base/package.js';
import { CheckpointError } from '../lib/index.js';
import { note } from './progress.js';

/** A Python is a running script of bench/peers. It answers each line of JSON with one. */
export interface Python extends Disposable {
  /** Sends a line, and then the bytes of `data`. */
  ask<Reply = number>(request: unknown, data?: readonly ArrayBufferView[]): Promise<Reply>;
}

const peers = join(thisPackage().directory, 'bench', 'peers');

/** The interpreter of an environment that bench/peers/setup makes. */
function interpreterOf(environment: string): string {
  const root = process.env.TENSORKEEP_PEERS ?? join(tmpdir(), 'tensorkeep-peers');
  return join(root, environment, 'bin', 'python');
}

const howToInstall = (environment: string): string =>
  `install it with ${join(peers, 'setup')} ${environment}`;

export function checkInstalled(environment: string): void {
  const python = interpreterOf(environment);
  if (!existsSync(python))
    throw new CheckpointError('NOT_FOUND', `There is no ${python}; ${howToInstall(environment)}`);
}

export function startPython(environment: string, script: string): Python {
  checkInstalled(environment);
  const child = spawn(interpreterOf(environment), ['-B', join(peers, script)], {
    stdio: ['pipe', 'pipe', 'inherit'],
    detached: true, // Ctrl-C then ends it through us, without a traceback.
  });
  const stop = (): void => {
    process.off('exit', stop);
    child.kill();
  };
  process.on('exit', stop);
  const replies = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  child.stdin.on('error', () => {}); // A peer that died is noticed by its silence.
  return {
    async ask(request, data = []) {
      child.stdin.write(`${JSON.stringify(request)}\n`);
      for (const slice of data.flatMap(slicesOf))
        await new Promise((written) => child.stdin.write(slice, written));
      const reply = await replies.next();
      if (reply.done) throw new CheckpointError('IO', `The peer ${script} ended without an answer`);
      return JSON.parse(reply.value);
    },
    [Symbol.dispose]: stop,
  };
}

/** Starts a peer that a case can do without, or says how to install it. */
export function startIfInstalled(
  peer: string,
  environment: string,
  script: string,
): Python | undefined {
  if (existsSync(interpreterOf(environment))) return startPython(environment, script);
  note(`${peer} is left out; ${howToInstall(environment)}`);
  return undefined;
}
