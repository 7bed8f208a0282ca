import { tmpdir } from 'node:os';
import { aPath, checkOptions } from '../base/options.js';
import { engine, refuseOnDeviceThread } from '../engine/engine.js';
import { enginePath, resolveLocalPath } from '../storage/local-path.js';
import { type Device, deviceAt } from './device.js';

interface CudaDeviceOptions {
  /** Where tensors of the kind `disk` go: by default the temporary directory. It should not be a tmpfs. */
  readonly spillDirectory?: string;
}

let warnedOfDriver = false;

/**
 * The devices `cuda:0` and on, numbered as CUDA does, or none where there is no driver. Every call
 * gives the same ones. A device takes no memory of its GPU until it is first used.
 *
 * @example
 * const gpus = cudaDevices();
 * const mesh = new Mesh(gpus, { data: gpus.length });
 */
export function cudaDevices(options: CudaDeviceOptions = {}): Device[] {
  checkOptions('cudaDevices()', options, {
    spillDirectory: aPath,
  });
  refuseOnDeviceThread('cudaDevices()');
  const { spillDirectory } = options;
  const { count, problem } = engine().openCuda(
    spillDirectory === undefined ? enginePath(tmpdir()) : resolveLocalPath(spillDirectory),
    spillDirectory === undefined,
  );
  if (problem !== '' && !warnedOfDriver) {
    warnedOfDriver = true;
    process.emitWarning(
      `There are no CUDA devices, since the driver cannot be used: ${problem}. See what nvidia-smi says.`,
      { code: 'TENSORKEEP_CUDA_DRIVER' },
    );
  }
  return Array.from({ length: count }, (_, ordinal) => deviceAt('cuda', ordinal));
}
