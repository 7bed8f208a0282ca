import {
  aBoolean,
  aFunction,
  anInteger,
  aSignal,
  checkOptions,
  isRecord,
  type Rule,
} from '../base/options.js';
import type { Watch } from '../engine/operation.js';
import { type Location, resolveLocation } from '../storage/location.js';
import { flatten } from '../tree/flatten.js';
import { Loans } from '../tree/loans.js';
import type { ConvertReport } from './safetensors-writer.js';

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

/**
 * Writes a tree as safetensors, durably and atomically, with its keys joined by dots. Unlike `save`
 * it takes no snapshot: leave the tensors alone until it has resolved. Lazy tensors are read one
 * at a time.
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
  const loans = new Loans(false, { takesLazy: true });
  try {
    const flat = flatten(tree, 'Cannot export the tree', true, loans);
    const [{ fillFromTree }, { writeSafetensors }] = await Promise.all([
      import('./fill.js'),
      import('./safetensors-writer.js'),
    ]);
    const { metadata = {} } = options;
    return await writeSafetensors(path, flat, { ...options, metadata }, fillFromTree(flat));
  } finally {
    loans.end();
  }
}
