// What the stores that join an object from parts have in common.

/** Joining or copying parts can take a store minutes, in which it says nothing. */
export const LONG_PATIENCE = 6;

export const COPY_PART_BYTES = 64 * 2 ** 20;
const COPY_PARTS_AT_ONCE = 4;

/**
 * Copies `size` bytes by `copyPart`, which takes a part's number and its `bytes=` range. Gives the
 * receipts, or undefined as soon as one is. All parts but the last have one size, as R2 demands.
 */
export async function copyInParts(
  size: number,
  copyPart: (part: number, range: string) => Promise<string | undefined>,
): Promise<string[] | undefined> {
  const partBytes = Math.max(COPY_PART_BYTES, Math.ceil(size / 10_000));
  const parts = Array.from({ length: Math.ceil(size / partBytes) }, (_, i) => i + 1);
  const copy = (part: number): Promise<string | undefined> =>
    copyPart(part, `bytes=${(part - 1) * partBytes}-${Math.min(part * partBytes, size) - 1}`);
  const receipts: string[] = [];
  while (parts.length > 0) {
    for (const receipt of await Promise.all(parts.splice(0, COPY_PARTS_AT_ONCE).map(copy))) {
      if (!receipt) return undefined;
      receipts.push(receipt);
    }
  }
  return receipts;
}
