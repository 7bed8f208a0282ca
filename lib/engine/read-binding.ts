import type { DType } from '../base/dtype.js';
import type { FoundFile } from '../formats/files.js';
import type { ArrayType } from '../formats/zarr/plan.js';
import type { Failure, Handle, NativeArray } from './binding.js';
import type { OutputBinding } from './output-binding.js';

/** native/codec/cast.h has the rules. Complex dtypes go only to each other. */
export interface Cast {
  readonly from: DType;
  readonly to: DType;
}

export interface Damage {
  readonly file: string;
  readonly failure: Failure;
  /** The array whose values are lost, if any. */
  readonly array?: number;
}

/** An open checkpoint. `names`, `documentOf`, `chunkCounts` and `storedSizes` have an entry per array. */
export interface Opened {
  readonly handle: number;
  /** Empty for a step of a run. */
  readonly tree: Buffer;
  readonly stepText: Buffer;
  /** Each ends with a NUL. */
  readonly names: string;
  /** Each distinct zarr.json. */
  readonly documents: readonly string[];
  readonly documentOf: Uint32Array;
  readonly chunkCounts: Uint32Array;
  readonly storedSizes: Float64Array;
  readonly storedBytes: number;
  readonly damage: readonly Damage[];
}

/** The part of the addon that reads checkpoints, and converts them. */
export interface ReadBinding extends OutputBinding {
  /** Fails with `NOT_FOUND` unless tensorkeep wrote it. */
  open(path: string): Handle<Opened>;
  close(checkpoint: number): void;
  read(request: {
    readonly checkpoint: number;
    /** One for each of the checkpoint's documents. */
    readonly types: readonly ArrayType[];
    /** Which arrays to read, and where each goes, none overlapping: `undefined` to only check it. */
    readonly arrays: Uint32Array;
    readonly targets: readonly (NativeArray | undefined)[];
    /** For each target whose dtype is not the stored one. */
    readonly casts: readonly (Cast | undefined)[];
    readonly pastDamage: boolean;
    readonly freshTargets: boolean;
  }): Handle<Damage[]>;

  /** Begins to open another program's checkpoint. `Files` in lib/formats/files.ts says what the next four do. */
  openFiles(directory: string): number;
  findFiles(checkpoint: number, names: readonly string[]): Handle<FoundFile[]>;
  listFiles(checkpoint: number, directory: string): Handle<string[]>;
  /** In rows of a file's number, an offset and a length. */
  readFiles(checkpoint: number, spans: Float64Array): Handle<Buffer[]>;
  /** Each key ends with a NUL, and has a row: which of `files`, an offset and a length. */
  listOcdbt(checkpoint: number): Handle<{ keys: string; values: Float64Array; files: FoundFile[] }>;
  /**
   * Makes it ready for `read`. Each chunk has a row: its array, its number in the grid, its first
   * byte, its file's number, its offset, its length and its CRC-32.
   */
  setArrays(checkpoint: number, typeOf: Uint32Array, chunks: Float64Array): void;

  /** On the calling thread. The views hold equally many elements, and may overlap. */
  cast(cast: Cast, from: ArrayBufferView, to: ArrayBufferView): void;
}
