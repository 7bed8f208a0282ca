import type { Handle } from './binding.js';

/** A file to write: its first bytes, and the sizes of the parts that follow those. */
export interface PlannedFile {
  readonly name: string;
  readonly header: Buffer;
  readonly sizes: readonly number[];
}

/** The part of the addon that offers parts of files as device memory. The caller frees each part. */
export interface OutputBinding {
  /** Creates safetensors files beside a path. `parts` has those of one file after the other. */
  beginOutput(request: {
    readonly path: string;
    readonly overwrite: boolean;
    readonly isDirectory: boolean;
    readonly files: readonly PlannedFile[];
  }): Handle<{ handle: number; parts: number[] }>;
  /** Publishes the files durably, or removes them. */
  endOutput(output: number, commit: boolean): Handle<void>;
  /** Parts of a file with no name, which goes away with the last of them. */
  spill(directory: string, sizes: readonly number[]): Handle<number[]>;
}
