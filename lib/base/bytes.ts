/** A DataView throws where a typed array is merely empty. */
export function byteLengthOf(view: ArrayBufferView): number {
  try {
    return view.byteLength;
  } catch {
    return 0;
  }
}

/** In slices, since a Buffer ends at 4 GiB in Node 20. */
function slicesOf({ buffer, byteOffset, byteLength }: ArrayBufferView): Buffer[] {
  const slice = 2 ** 30;
  return Array.from({ length: Math.ceil(byteLength / slice) }, (_, i) =>
    Buffer.from(buffer, byteOffset + i * slice, Math.min(slice, byteLength - i * slice)),
  );
}

/** Between views of one size. */
export function copyBytes(from: ArrayBufferView, to: ArrayBufferView): void {
  const targets = slicesOf(to);
  for (const [i, slice] of slicesOf(from).entries()) targets[i].set(slice);
}

export function sameBytes(a: ArrayBufferView, b: ArrayBufferView): boolean {
  const others = slicesOf(b);
  return a.byteLength === b.byteLength && slicesOf(a).every((slice, i) => slice.equals(others[i]));
}
