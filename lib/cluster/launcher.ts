import { CheckpointError } from '../base/error.js';

/** The variables for rank and size. A launcher that runs within another comes first. */
const launchers = [
  ['RANK', 'WORLD_SIZE'],
  ['OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE'],
  ['SLURM_PROCID', 'SLURM_STEP_NUM_TASKS'],
  ['SLURM_PROCID', 'SLURM_NTASKS'],
  ['JOB_COMPLETION_INDEX', 'WORLD_SIZE'], // An indexed Job of Kubernetes.
] as const;

function numberIn(name: string): number {
  const text = process.env[name]?.trim() ?? '';
  if (/^\d{1,9}$/.test(text)) return Number(text);
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    `The environment variable ${name} must be a whole number, but is ${JSON.stringify(text)}`,
  );
}

/** What the options leave out comes from the environment. */
export function rankAndSize(given: { rank?: number; size?: number }): {
  rank: number;
  size: number;
} {
  const { env } = process;
  const names = launchers.find(
    ([rank, size]) =>
      (given.rank !== undefined || env[rank]) && (given.size !== undefined || env[size]),
  );
  if (names)
    return { rank: given.rank ?? numberIn(names[0]), size: given.size ?? numberIn(names[1]) };
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    'joinCluster() finds no rank and size. Start the processes with torchrun, srun or mpirun, ' +
      'set RANK and WORLD_SIZE, or pass the options rank and size',
  );
}
