import { elementCount } from '../base/shape.js';
import type { ArrayType, Damage, NativeArray } from '../engine/records.js';

/** A Group is the arrays whose bytes lie under one checksum. */
interface Group {
  /** The array that has the checksum. */
  readonly checker: number;
  readonly arrays: number[];
  elements: number;
  /** The elements that have been read since the last check. */
  read: number;
}

/** An array's number, and where it goes. With no memory and no shards, it is only checked. */
type Target = readonly [array: number, target: NativeArray | undefined, ...rest: unknown[]];

/**
 * Checksums tracks the CRC-32s that no single read covers: that of a storage with several views, and
 * that of an array which is read in pieces. Such a checksum is checked once reads have asked for as
 * many elements as lie under it. So a whole read checks all, and a small one stays small.
 */
export class Checksums {
  readonly #typeOf: (array: number) => ArrayType;
  readonly #groups = new Map<number, Group>();

  constructor(typeOf: (array: number) => ArrayType) {
    this.#typeOf = typeOf;
  }

  /** Records that the checksum of `checker` covers the bytes of `array`. */
  cover(checker: number, array: number): Group {
    const group = this.#groups.get(checker) ?? { checker, arrays: [], elements: 0, read: 0 };
    group.arrays.push(array);
    group.elements += elementCount(this.#typeOf(array).shape);
    this.#groups.set(checker, group).set(array, group);
    return group;
  }

  isGrouped(array: number): boolean {
    return this.#groups.has(array);
  }

  /** The checks that have to go along with a read. The targets number the arrays from `first` on. */
  dueWith(targets: readonly Target[], first: number): [number, undefined][] {
    const due: [number, undefined][] = [];
    for (const [number, target] of targets) {
      const array = number - first;
      const { shape, codec } = this.#typeOf(array);
      const hasOwn = codec.check === 'crc32';
      let group = this.#groups.get(array);
      if (!group && !hasOwn) continue;
      const all = elementCount(shape);
      const wanted =
        Array.isArray(target) && target.length > 0
          ? target.reduce((sum, shard) => sum + elementCount(shard.shape), 0)
          : all;
      const isWhole = wanted >= all && !(Array.isArray(target) && target[0]?.rows);
      // A chunk with a header or with compression is always decoded, and so checked, to its end.
      if (hasOwn && (isWhole || codec.compression !== 'none' || codec.headerBytes > 0)) {
        if (group) group.read = 0;
        continue;
      }
      group ??= this.cover(array, array);
      group.read += Math.min(wanted, all);
      if (group.read < group.elements) continue;
      group.read = 0;
      due.push([first + group.checker, undefined]);
    }
    return due;
  }

  /** A checksum does not tell which byte is wrong, so its failure costs each array under it. */
  spread(found: readonly Damage[]): Damage[] {
    const blamed = new Set<Group>();
    return found.flatMap((damage) => {
      const { array = -1 } = damage;
      const group = this.#groups.get(array);
      if (!group || this.#typeOf(array).codec.check !== 'crc32') return damage;
      if (blamed.has(group)) return [];
      blamed.add(group);
      return group.arrays.map((one) => ({ ...damage, array: one }));
    });
  }
}
