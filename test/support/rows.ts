import { openCheckpoint, tensor } from 'tensorkeep';
import { expect } from 'vitest';
import { expectSame } from './data.js';

/** Gathers rows of a tensor in memory. */
export function rowsOf({ data, shape, dtype }, indices) {
  const width = data.length / shape[0];
  const gathered = new data.constructor(indices.length * width);
  for (const [place, row] of indices.entries())
    gathered.set(data.subarray(row * width, (row + 1) * width), place * width);
  return tensor(gathered, { shape: [indices.length, ...shape.slice(1)], dtype });
}

/** Expects rows and adjacent slices of each named tensor to be those of a whole read, also when cached. */
export async function expectRowsOfWholeReads(source, names?, options = {}) {
  const handle = await openCheckpoint(source);
  try {
    const hasRows = (name) =>
      handle.get(name).shape[0] > 0 && !/^i?q\d/.test(handle.get(name).dtype);
    const checked = names ?? handle.keys().filter(hasRows);
    expect(checked).not.toEqual([]);
    for (const name of checked) {
      const whole = await handle.read(name, options);
      const last = whole.shape[0] - 1;
      const indices = [last, 0, last >> 1, last, Math.min(1, last), Math.floor(last / 3)];
      for (const some of [indices, [last >> 1], indices])
        expectSame(await handle.rows(name, some, options), rowsOf(whole, some));
      for (let row = Math.max(last - 3, 0); row <= last; row++)
        expectSame(await handle.slice(name, [[row, row + 1]], options), rowsOf(whole, [row]));
    }
  } finally {
    await handle.close();
  }
}
