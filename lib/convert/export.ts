import { CheckpointError } from '../base/error.js';
import {
  aBoolean,
  aFunction,
  anInteger,
  aSignal,
  checkOptions,
  isRecord,
  type Rule,
} from '../base/options.js';
import { byteSize } from '../base/shape.js';
import type { TensorData } from '../device/device-tensor.js';
import { DeviceTensor } from '../device/device-tensor.js';
import { shardsOf, startMoves, transfer } from '../device/transfer.js';
import { runOperation, type Watch } from '../engine/operation.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { allocateLeaf } from '../tree/array-leaf.js';
import { flatten } from '../tree/flatten.js';
import { Loans } from '../tree/loans.js';
import { type ConvertReport, type Part, writeSafetensors } from './safetensors-writer.js';

export interface ExportOptions extends Watch {
  /** Replace safetensors that are already there, atomically. Nothing else is ever replaced. */
  readonly overwrite?: boolean;
  /** Write a directory of shards with at most this many bytes of tensors each, and an index. */
  readonly maxShardBytes?: number;
  /** The file's `__metadata__`, such as `{ format: 'pt' }`. */
  readonly metadata?: Readonly<Record<string, string>>;
}

export const exportRules: Record<keyof ExportOptions, Rule> = {
  overwrite: aBoolean,
  maxShardBytes: anInteger(1),
  metadata: [
    'an object of strings',
    (value) => isRecord(value) && Object.values(value).every((text) => typeof text === 'string'),
  ],
  signal: aSignal,
  onProgress: aFunction,
};

/** Progress is reported, and an abort noticed, after about this much. */
const BATCH_BYTES = 64 * 2 ** 20;

function* inBatches(parts: readonly Part[]): Generator<{ batch: Part[]; bytes: number }> {
  let next = { batch: [] as Part[], bytes: 0 };
  for (const part of parts) {
    next.batch.push(part);
    next.bytes += byteSize(part.node);
    if (next.bytes < BATCH_BYTES) continue;
    yield next;
    next = { batch: [], bytes: 0 };
  }
  if (next.batch.length > 0) yield next;
}

/** What the host cannot reach goes through its memory. */
async function withinReach({ node }: Part, from: TensorData): Promise<TensorData> {
  if (!(from instanceof DeviceTensor)) return from;
  if (from.shards.length < from.sharding.mesh.devices.length) {
    throw new CheckpointError(
      'UNSUPPORTED',
      'Cannot export a tensor that lies in several processes; save it, and convert the checkpoint',
    );
  }
  if (from.sharding.isAddressable) return from;
  const to = allocateLeaf('Tensor', node).contents;
  await transfer([{ spec: node, from, to }]);
  return to;
}

/**
 * Writes a tree as safetensors, durably and atomically, with its keys joined by dots. Unlike `save`
 * it takes no snapshot: leave the tensors alone until it has resolved.
 *
 * @example
 * await exportSafetensors('model.safetensors', state.params, { metadata: { format: 'pt' } });
 */
export async function exportSafetensors(
  location: Location,
  tree: unknown,
  options: ExportOptions = {},
): Promise<ConvertReport> {
  const path = resolveLocation(location);
  checkOptions('exportSafetensors()', options, exportRules);
  const { metadata = {}, signal, onProgress } = options;
  const loans = new Loans(false);
  try {
    const flat = flatten(tree, 'Cannot export the tree', true, loans);
    return await writeSafetensors(path, flat, { ...options, metadata }, async (parts, context) => {
      const totalBytes = parts.reduce((sum, { node }) => sum + byteSize(node), 0);
      let done = 0;
      for (const { batch, bytes } of inBatches(parts)) {
        const sources = await Promise.all(
          batch.map((part) => withinReach(part, flat.contents[part.node.index])),
        );
        const [, start] = startMoves(
          batch.map(({ node, to }, i) => ({ spec: node, from: shardsOf(sources[i], node), to })),
        );
        done += bytes;
        const report = (): void => onProgress?.({ bytes: done, totalBytes });
        await runOperation({ context, signal, onProgress: report }, start);
      }
    });
  } finally {
    loans.end();
  }
}
