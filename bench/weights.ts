// How small trained weights get, beside zstd level 1 on each tensor, which is Orbax's default.
// Usage: node dist/bench/weights.js model.json..., each a TensorFlow.js model in float32.
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { compress } from 'zstd-napi';
import { elementCount } from '../lib/base/shape.js';
import { formatBytes, printable } from '../lib/base/text.js';
import { restore, save, type Tensor, tensor } from '../lib/index.js';

interface Group {
  readonly paths: string[];
  readonly weights: { name: string; shape: number[]; dtype: string; quantization?: object }[];
}

function loadModel(file: string): Tensor[] {
  const groups: Group[] = JSON.parse(readFileSync(file, 'utf8')).weightsManifest;
  return groups.flatMap(({ paths, weights }) => {
    const { buffer } = new Uint8Array(
      Buffer.concat(paths.map((path) => readFileSync(join(dirname(file), path)))),
    );
    let offset = 0;
    return weights.map(({ name, shape, dtype, quantization }) => {
      if (dtype !== 'float32' || quantization)
        throw new Error(printable(`${name} in ${file} is not float32`));
      const data = new Float32Array(buffer, offset, elementCount(shape));
      offset += data.byteLength;
      return tensor(data, { shape });
    });
  });
}

for (const file of process.argv.slice(2)) {
  for (const cast of ['float32', 'bfloat16'] as const) {
    const directory = mkdtempSync(join(tmpdir(), 'tensorkeep-bench-'));
    const { storedBytes } = await save(directory, loadModel(file), { cast });
    const buffers = (await restore<Tensor[]>(directory)).map(({ data }) =>
      Buffer.from(data.buffer),
    );
    rmSync(directory, { recursive: true });
    const bytes = buffers.reduce((sum, { length }) => sum + length, 0);
    const zstdBytes = buffers.reduce(
      (sum, buffer) => sum + compress(buffer, { compressionLevel: 1 }).length,
      0,
    );
    const percent = (part: number): string => `${((100 * part) / bytes).toFixed(1)}%`;
    console.log(
      `${printable(file)} in ${cast}, ${formatBytes(bytes)} in ${buffers.length} tensors: stored as ${percent(storedBytes)}; zstd gives ${percent(zstdBytes)}`,
    );
  }
}
