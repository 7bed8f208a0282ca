import { join } from 'node:path';
import { onTestFinished } from 'vitest';
import { startScript } from './child.js';
import { scratch } from './files.js';

/** In each rank's scope, besides `cluster` and `rank`. */
const prelude = `
  import { expectedState, shardedState, shardsMatch } from './test/support/cluster-state.js';
  const rank = Number(process.env.RANK);
  const say = (value) => fs.writeSync(1, JSON.stringify(value ?? null) + '\\n');
  /** 'ok', or how it failed. */
  const attempt = async (work) => {
    try { await work(); return 'ok'; }
    catch (error) { if (!(error instanceof CheckpointError)) throw error; return error.code + ': ' + error.message; }
  };
  const spin = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);`;

/**
 * Starts one process of a cluster. `options` are those of joinCluster, or with `join: false` the
 * body joins by itself. `said` resolves to what it has passed to `say`, and how it ended.
 */
export function startRank(
  rank,
  size,
  { join: joins = true, devices = 1, env = {}, ...options },
  values,
  body,
) {
  const joining = `const cluster = await joinCluster({ ...options, devices: cpuDevices(${devices}) });`;
  const { child, ended } = startScript(
    { ...values, options: { timeoutMs: 60_000, ...options } },
    [prelude, joins ? joining : '', body].join('\n'),
    { RANK: `${rank}`, WORLD_SIZE: `${size}`, ...env },
  );
  onTestFinished(() => void child.kill('SIGKILL'));
  const said = ended.then(({ code, signal, stdout, stderr }) => {
    if (signal !== 'SIGKILL' && (code !== 0 || stderr !== ''))
      throw new Error(`Rank ${rank} ended with ${code ?? signal}:\n${stderr}`);
    return [
      ...stdout
        .split('\n')
        .filter(Boolean)
        .map((line) => JSON.parse(line)),
      ...(signal ? ['killed'] : []),
    ];
  });
  return { child, said };
}

export const freshCoordinator = () => join(scratch(), 'meet');

/** Runs the body in each of `size` processes, and gives what each has said. */
export function runRanks(size, options, values, body) {
  const all = { coordinator: options.coordinator ?? freshCoordinator(), ...options };
  return Promise.all(
    Array.from({ length: size }, (_, rank) => startRank(rank, size, all, values, body).said),
  );
}

export const fromEach = (size, ...said) => Array(size).fill(said);
