// Two different programs of the same length, for bench/dispatch.ts to run on devices.
import type { LocalShard } from '../lib/index.js';

export function decay({ data }: LocalShard<Float32Array>, passes: number): void {
  for (let pass = 0; pass < passes; pass++)
    for (let i = 0; i < data.length; i++) data[i] = data[i] * 0.5 + 1;
}

export function reflect({ data }: LocalShard<Float32Array>, passes: number): void {
  for (let pass = 0; pass < passes; pass++)
    for (let i = 0; i < data.length; i++) data[i] = 3 - data[i] * 0.25;
}
