import type { Shape } from '../../base/shape.js';
import type { Document } from '../../engine/binding.js';
import type { Catalog } from '../catalog.js';
import { type Files, fieldsOf, readJson } from '../files.js';

/** Where Orbax notes which arrays are JAX's PRNG keys. Each process writes the same for those. */
export const ARRAY_NOTES = 'array_metadatas';
const FILE = `${ARRAY_NOTES}/process_0`;

/** The implementations of a tree's keys, by the names of their arrays. */
export type KeysByName = ReadonlyMap<string, string>;

export function keysDocument(
  keys: readonly { name: string; shape: Shape; implementation: string }[],
): Document {
  const entries = keys.map(({ name, shape, implementation }) => ({
    array_metadata: {
      param_name: name,
      write_shape: shape,
      chunk_shape: shape,
      ext_metadata: { random_key_impl: implementation },
    },
  }));
  return { name: FILE, parts: [Buffer.from(JSON.stringify({ array_metadatas: entries }))] };
}

export async function readKeys(files: Files, catalog: Catalog): Promise<KeysByName> {
  const keys = new Map<string, string>();
  const [file] = await files.find([FILE]);
  if (file.kind !== 'file') return keys;
  catalog.countFile(file);
  const { array_metadatas: entries } = fieldsOf(await readJson(files, file));
  for (const entry of Array.isArray(entries) ? entries : []) {
    const { param_name: name, ext_metadata: notes } = fieldsOf(fieldsOf(entry).array_metadata);
    const { random_key_impl: implementation } = fieldsOf(notes);
    if (typeof name === 'string' && typeof implementation === 'string')
      keys.set(name, implementation);
  }
  return keys;
}
