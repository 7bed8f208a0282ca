import { types } from 'node:util';
import type { DataOf, DType, TypedArray } from '../base/dtype.js';
import { CheckpointError, callerError, invalidArgument } from '../base/error.js';
import { anything, checkOptions } from '../base/options.js';
import { checkShape, type Shape } from '../base/shape.js';
import { tensor } from '../base/tensor.js';
import { engine } from '../engine/engine.js';
import { EngineMemory } from './backend.js';
import { DeviceTensor } from './device-tensor.js';
import { Sharding } from './sharding.js';

export interface AssembleOptions<D extends DType = DType> {
  /** Of the whole tensor. */
  readonly shape: Shape;
  readonly sharding: Sharding;
  /** By default, that of the typed arrays. */
  readonly dtype?: D;
}

function checkCanWrap(buffer: ArrayBufferLike): void {
  if (types.isSharedArrayBuffer(buffer)) return;
  if (buffer.resizable)
    throw new CheckpointError('INVALID_ARGUMENT', 'its buffer could shrink while in use');
  if (engine().canPinBuffersForGood) return;
  throw new CheckpointError(
    'UNSUPPORTED',
    'in this runtime its buffer could be freed while in use; put it in a SharedArrayBuffer, or copy it with devicePut()',
  );
}

/**
 * A sharded tensor over the caller's own typed arrays, one for each device of the mesh that is this
 * process's, in the mesh's order. Nothing is copied. Replicas may be the same array.
 */
export function tensorFromShards<D extends DType>(
  buffers: readonly DataOf<D>[],
  options: AssembleOptions<D>,
): DeviceTensor<D> {
  checkOptions('tensorFromShards()', options, {
    shape: anything,
    sharding: anything,
    dtype: anything,
  });
  const { shape, sharding } = options;
  checkShape('The shape of a sharded tensor', shape);
  if (
    !(sharding instanceof Sharding) ||
    !sharding.isAddressable ||
    sharding.memoryKind === 'pinned_host'
  ) {
    throw invalidArgument(
      'The option sharding of tensorFromShards()',
      "a sharding of the kind 'unpinned_host', or 'device' on CPU devices",
      sharding,
    );
  }
  const { devices } = sharding.mesh;
  const own = devices.filter(({ isRemote }) => !isRemote);
  if (!Array.isArray(buffers) || buffers.length !== own.length) {
    throw invalidArgument(
      'The shards',
      `an array of ${own.length} typed arrays, one for each device${sharding.isInCluster ? ' of this process' : ''}`,
      buffers,
    );
  }
  let dtype: DType | undefined = options.dtype;
  let next = 0;
  const views = sharding.boxes(shape).map((box, i) => {
    if (devices[i].isRemote) return undefined;
    try {
      const shard = tensor(buffers[next++] as TypedArray, { shape: box.shape, dtype } as object);
      checkCanWrap(shard.data.buffer);
      dtype = shard.dtype;
      return shard.data as DataOf<D>;
    } catch (error) {
      throw callerError(`Cannot use the shard for ${devices[i].id}`, error);
    }
  });
  if (dtype === undefined)
    throw invalidArgument('With no shard in this process, the option dtype', 'given', dtype);
  const memories = views.map(
    (view, i) => view && new EngineMemory(engine().wrap(devices[i].localId, view)),
  );
  return new DeviceTensor({ shape, dtype }, sharding, memories, views);
}
