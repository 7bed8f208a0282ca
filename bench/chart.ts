import { comparedColumns, rivalsOf, titleOf, type WorkloadResult } from './report.js';

const LABELS = 130;
const COLUMN = 240;
const LONGEST_BAR = 165;
const ROW = 19;

const escaped = (text: string): string =>
  text.replace(/[<>&"]/g, (character) => `&#${character.charCodeAt(0)};`);

const text = (x: number, y: number, content: string, attributes = ''): string =>
  `<text x="${x}" y="${y}"${attributes}>${escaped(content)}</text>`;

const duration = (ms: number): string =>
  ms < 999.5 ? `${ms.toFixed(0)} ms` : `${(ms / 1000).toFixed(ms < 9995 ? 2 : 1)} s`;

/** An SVG with a panel for each workload and timing. Each panel has a linear scale of its own. */
export function drawChart(workloads: readonly WorkloadResult[], caption: string): string {
  const bold = ' font-weight="bold"';
  const parts = comparedColumns.map(({ title }, i) =>
    text(LABELS + i * COLUMN, 24, title, `${bold} font-size="14"`),
  );
  let y = 30;
  for (const workload of workloads) {
    const shown = [{ ...workload.contenders[0], name: 'tensorkeep' }, ...rivalsOf(workload)];
    y += 24;
    parts.push(text(12, y - 4, titleOf(workload), bold));
    for (const [row, { name, median }] of shown.entries()) {
      parts.push(text(LABELS - 8, y + 14, name, ' text-anchor="end"'));
      for (const [i, { key }] of comparedColumns.entries()) {
        const ms = median[key];
        if (ms === undefined) continue;
        const x = LABELS + i * COLUMN;
        const width = Math.max(
          1,
          Math.round((LONGEST_BAR * ms) / Math.max(...shown.map((each) => each.median[key] ?? 0))),
        );
        parts.push(
          `<rect x="${x}" y="${y + 3}" width="${width}" height="${ROW - 5}" fill="${row === 0 ? '#0b6bcb' : '#aab2bd'}"/>`,
          text(x + width + 5, y + 14, duration(ms), row === 0 ? bold : ''),
        );
      }
      y += ROW;
    }
  }
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${LABELS + comparedColumns.length * COLUMN}" height="${y + 36}" font-family="sans-serif" font-size="12" fill="#1f2328">`,
    '<title>How long saves and restores take</title>',
    '<rect width="100%" height="100%" fill="#fff"/>',
    ...parts,
    text(12, y + 24, caption, ' fill="#59636e"'),
    '</svg>\n',
  ].join('\n');
}
