import { formatTable } from '../lib/base/text.js';
import { engine } from '../lib/engine/engine.js';
import { configure } from '../lib/index.js';
import type { Scenario } from './contender.js';
import { dataKinds, makeLeaves, timeKind } from './kinds.js';
import { startIfInstalled } from './python.js';
import { percent } from './report.js';
import { medianFigures } from './rounds.js';
import { defaultSize, totalBytes } from './workloads.js';

interface Coding {
  readonly encodeMs: number;
  readonly decodeMs: number;
  /** The encoded size over the plain one. */
  readonly stored: number;
}

/** The codecs and levels of Blosc2 that are timed. */
const bloscSettings = { 'Blosc2, zstd 1': ['ZSTD', 1], 'Blosc2, LZ4 5': ['LZ4', 5] };

/**
 * Compression on one thread, for each kind of data. Our figures are those of a whole save and
 * restore, with checksums and I/O. Blosc2's are from memory to memory.
 */
export const codec: Scenario = async ({ directory, runs, size = defaultSize(2 ** 26) }) => {
  using python = startIfInstalled('Blosc2', 'blosc2', 'code_blosc2.py');
  const before = engine().status().settings;
  configure({ threads: 1 });
  const figures: Record<string, number> = {};
  const rows = [['', '', 'encode', 'decode', 'stored']];
  for (const name of Object.keys(dataKinds).filter((name) => !dataKinds[name].options)) {
    const leaves = makeLeaves(name, size);
    const views = leaves.map(({ data }) => data);
    const bytes = totalBytes(leaves);
    const add = (
      prefix: string,
      labels: string[],
      { encodeMs, decodeMs, stored }: Coding,
    ): void => {
      const rates = [encodeMs, decodeMs].map((ms) => bytes / 1e6 / ms);
      figures[`${prefix}EncodeGBps`] = rates[0];
      figures[`${prefix}DecodeGBps`] = rates[1];
      figures[`${prefix}Stored`] = stored;
      rows.push([...labels, ...rates.map((rate) => rate.toFixed(2)), percent(stored)]);
    };
    const { saveMs, restoreMs, stored } = await timeKind(name, leaves, { directory, runs });
    add(name, [name, 'tensorkeep'], { encodeMs: saveMs, decodeMs: restoreMs, stored });
    if (!python) continue;
    await python.ask({ bytes, width: views[0].BYTES_PER_ELEMENT }, views);
    for (const [peer, [codec, level]] of Object.entries(bloscSettings)) {
      const round = (): Promise<Coding> => python.ask({ codec, level });
      add(`${peer}: ${name}`, ['', peer], await medianFigures(`${name} by ${peer}`, runs, round));
    }
  }
  configure(before);
  return {
    figures,
    summary: `GB for each second of processor time. Only tensorkeep's includes checksums and I/O.\n${formatTable(rows, 2)}`,
  };
};
