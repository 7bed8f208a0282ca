import { aSignal, checkOptions } from '../base/options.js';
import type { Watch } from '../engine/operation.js';
import type { Source } from '../storage/source.js';
import type { CheckpointHandle } from './handle.js';
import { OpenSource } from './open-source.js';
import { CheckpointReader } from './reader.js';

/** Closes the files of handles that were dropped while open. */
const dropped = new FinalizationRegistry((source: OpenSource) => void source.close());

/**
 * Parses a checkpoint once, and keeps it open until `close`. `signal` stops only the opening.
 *
 * @example
 * await using model = await openCheckpoint('model.safetensors');
 * const rows = await model.slice('embed.weight', [[100, 200]]);
 * for await (const [name, tensor] of model) console.log(name, tensor.shape);
 */
export async function openCheckpoint(
  source: Source,
  options: Pick<Watch, 'signal'> = {},
): Promise<CheckpointHandle> {
  checkOptions('openCheckpoint()', options, { signal: aSignal });
  const open = await OpenSource.open(source, 'read', options.signal);
  try {
    const reader = new CheckpointReader(open);
    reader.checkWhole();
    const handle = (await import('./handle.js')).handleOf(reader);
    dropped.register(handle, open);
    return handle;
  } catch (error) {
    await open.close();
    throw await open.explain(error);
  }
}
