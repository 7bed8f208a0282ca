import { stripVTControlCharacters } from 'node:util';

/** One longer cell sticks out, and does not push the whole column aside. */
const WIDEST_COLUMN = 72;

const widthOf = (cell: string): number =>
  (cell.includes('\x1b') ? stripVTControlCharacters(cell) : cell).length;

/** Lines up cells in columns: the first `leftColumns` on the left, the others on the right. */
export function formatTable(rows: readonly (readonly string[])[], leftColumns = 1): string {
  const widths: number[] = [];
  for (const row of rows) {
    for (const [i, cell] of row.entries()) {
      // Nothing has to line up after the last cell of a row.
      const counts = i >= leftColumns || i < row.length - 1;
      const width = counts && widthOf(cell) <= WIDEST_COLUMN ? widthOf(cell) : 0;
      widths[i] = Math.max(widths[i] ?? 0, width);
    }
  }
  const pad = (cell: string, i: number): string => {
    const padding = ' '.repeat(Math.max(widths[i] - widthOf(cell), 0));
    return i < leftColumns ? cell + padding : padding + cell;
  };
  return rows.map((row) => row.map(pad).join('  ').trimEnd()).join('\n');
}
