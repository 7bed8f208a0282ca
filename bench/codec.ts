import { engine } from '../lib/engine/engine.js';
import { median, type Scenario } from './contender.js';
import { generate } from './workloads.js';

/** Times the encoding and decoding of chunks on one core, checksums included. */
export const codec: Scenario = async ({ runs, size = 2 ** 28 }) => {
  const figures: Record<string, number> = {};
  const lines = (['bfloat16', 'float32'] as const).map((dtype) => {
    const width = dtype === 'float32' ? 4 : 2;
    const { data } = generate([
      { name: 'w', shape: [Math.ceil(size / width)], dtype, deviation: 0.02 },
    ]).w;
    const rounds = Array.from({ length: runs }, () => engine().probes.timeCodec(data, width));
    const [into, out] = (['encodeMs', 'decodeMs'] as const).map(
      (key) => data.byteLength / 1e6 / median(rounds.map((round) => round[key])),
    );
    const stored = rounds[0].storedBytes / data.byteLength;
    Object.assign(figures, {
      [`${dtype}EncodeGBps`]: into,
      [`${dtype}DecodeGBps`]: out,
      [`${dtype}Stored`]: stored,
    });
    return `${dtype} goes in at ${into.toFixed(2)} GB/s and out at ${out.toFixed(2)}, stored as ${(100 * stored).toFixed(2)}%`;
  });
  return { figures, summary: `on one core, ${lines.join('; ')}.` };
};
