import type { DType } from '../base/dtype.js';
import type { ArrayType, Failure, Handle, NativeArray } from './binding.js';
import type { OutputBinding, Readers } from './output-binding.js';

export interface FoundFile {
  readonly name: string;
  readonly kind: 'absent' | 'directory' | 'file';
  /** What the engine knows it by. */
  readonly number: number;
  /** 0 unless it is a file. */
  readonly size: number;
}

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

/** What is at a path. `names`, `documentOf` and `storedSizes` have an entry for each array. */
export interface Opened {
  readonly handle: number;
  /** Unless it is tensorkeep's `own`, the rest is empty. A `file` is found in the directory above it. */
  readonly kind: 'own' | 'directory' | 'file';
  /** Empty for a step of a run. */
  readonly tree: Buffer;
  readonly stepText: Buffer;
  /** Each ends with a NUL. */
  readonly names: string;
  /** Each distinct zarr.json. */
  readonly documents: readonly string[];
  readonly documentOf: Uint32Array;

  readonly storedSizes: Float64Array;
  readonly storedBytes: number;
  readonly damage: readonly Damage[];
}

/** The part of the addon that reads checkpoints, and converts them. */
export interface ReadBinding extends OutputBinding {
  /** Comes after this thread's saves to the path. Fails with `NOT_FOUND` if nothing is there. */
  open(path: string, bypassesCache: boolean): Handle<Opened>;
  read(request: {
    readonly checkpoint: number;

    /** Which arrays to read, and where each goes, none overlapping: `undefined` to only check it. */
    readonly arrays: Uint32Array;
    readonly targets: readonly (NativeArray | undefined)[];
    /** For each target whose dtype is not the stored one. */
    readonly casts: readonly (Cast | undefined)[];
    readonly pastDamage: boolean;
    readonly freshTargets: boolean;
  }): Handle<Damage[]>;

  /** `Files` in lib/formats/files.ts says what the next four do. */
  findFiles(checkpoint: number, names: readonly string[]): Handle<FoundFile[]>;
  listFiles(checkpoint: number, directory: string): Handle<string[]>;
  /** In rows of a file's number, an offset and a length. */
  readFiles(checkpoint: number, spans: Float64Array): Handle<Buffer[]>;
  /** The users who may read all of these open checkpoints, and the directory `run` unless it is ''. */
  findReaders(checkpoints: readonly number[], run: string): Handle<Readers>;
  /** `Files.addContents`. */
  addContents(checkpoint: number, name: string, bytes: Uint8Array): FoundFile;
  /** Offers bytes, or a copy of them, as a file at `path` until the handle is released. */
  lendBytes(bytes: ArrayBufferView, inPlace: boolean): { handle: number; path: string };
  /** Each key ends with a NUL, and has a row: which of `files`, an offset and a length. */
  listOcdbt(checkpoint: number): Handle<{ keys: string; values: Float64Array; files: FoundFile[] }>;
  /**
   * Makes it ready for `read`. Our own checkpoint takes a type for each of its documents. Another
   * program's also takes each array's type, and a row for each chunk: its array, its number in the
   * grid, its first byte, its file's number, its offset, its length and its CRC-32 or 0.
   */
  setArrays(
    checkpoint: number,
    types: readonly ArrayType[],
    typeOf?: Uint32Array,
    chunks?: Float64Array,
  ): void;
  /** On the calling thread. The views hold equally many elements, and may overlap. */
  cast(cast: Cast, from: ArrayBufferView, to: ArrayBufferView): void;
  /** Memory that takes a byte for each element, and packs it into `part`. The caller releases both. */
  packInto(part: number, bits: number): number;
}
