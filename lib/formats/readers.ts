import type { Catalog } from './catalog.js';
import type { Files, FoundFile } from './files.js';
import { readSafetensors } from './safetensors/reader.js';
import type { ReadableContent } from './sniff.js';
import type { Parsed } from './stored-tree.js';

export type Reader = (files: Files, file: FoundFile, catalog: Catalog) => Promise<Parsed>;

/** Imports a module when it is first needed, so that a program pays only for the formats that it reads. */
export function lazily<T>(load: () => Promise<T>): () => Promise<T> {
  let loaded: Promise<T> | undefined;
  return () => {
    loaded ??= load();
    return loaded;
  };
}

const pytorch = lazily(async () => (await import('./pytorch/pytorch.js')).readPytorch);
const json = lazily(async () => (await import('./json-file.js')).readJsonFile);

const readers: Record<ReadableContent, () => Promise<Reader>> = {
  safetensors: async () => readSafetensors,
  pytorch,
  pickle: pytorch,
  gguf: lazily(async () => (await import('./gguf/gguf.js')).readGguf),
  onnx: lazily(async () => (await import('./onnx/onnx.js')).readOnnx),
  index: json,
  tfjs: json,
  npy: lazily(async () => (await import('./numpy/npy.js')).readNpy),
  zip: lazily(async () => (await import('./numpy/npz.js')).readNpz),
  msgpack: lazily(async () => (await import('./flax/flax.js')).readFlax),
};

export const readerOf = (content: ReadableContent): Promise<Reader> => readers[content]();
