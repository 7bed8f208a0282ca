import { mapValues } from '../lib/base/group.js';
import { byteSize, elementCount, type Shape, type TensorSpec } from '../lib/base/shape.js';
import { machineLimits } from '../lib/engine/machine.js';
import { type Tensor, tensor } from '../lib/index.js';
import type { Contender } from './contender.js';

export type State = Record<string, Tensor>;

/** A Workload is a state that all contenders save and restore. */
export interface Workload {
  readonly state: State;
  /** Changes the state before each save. */
  readonly change?: (state: State) => void;
  /** The contenders that only this workload has. */
  readonly contenders: readonly Contender[];
}

/** A leaf of normally distributed values, or of their squares. */
export interface LeafSpec {
  readonly name: string;
  readonly shape: Shape;
  readonly dtype: 'float32' | 'bfloat16';
  readonly deviation: number;
  readonly squared?: boolean;
}

function numbered(
  prefix: string,
  shapes: readonly Shape[],
  rest: Partial<LeafSpec> = {},
): LeafSpec[] {
  return shapes.map((shape, i) => ({
    name: `${prefix}${i}`,
    shape,
    dtype: 'float32',
    deviation: 0.02,
    ...rest,
  }));
}

function gpt2Shapes(): Shape[] {
  const width = 768;
  const norm = [[width], [width]];
  const dense = (from: number, to: number): Shape[] => [[from * width, to * width], [to * width]];
  const layer = [...norm, ...dense(1, 3), ...dense(1, 1), ...norm, ...dense(1, 4), ...dense(4, 1)];
  return [[50257, width], [1024, width], ...norm, ...Array(12).fill(layer).flat()];
}

/** The generated workloads, each with its explanation in `--help`. */
export const workloads = {
  adam: {
    description: "GPT-2 small in float32 with Adam's moments: 444 tensors, 1.49 GB",
    specs: () => [
      ...numbered('p', gpt2Shapes()),
      ...numbered('m', gpt2Shapes(), { deviation: 1e-3 }),
      ...numbered('v', gpt2Shapes(), { deviation: 1e-3, squared: true }),
    ],
  },
  bf16: {
    description: '32 bfloat16 matrices, 1.07 GB',
    specs: () => numbered('w', Array(32).fill([4096, 4096]), { dtype: 'bfloat16' }),
  },
  one: {
    description: 'one float32 matrix, 1.20 GB',
    specs: () => numbered('w', [[30000, 10000]], { deviation: 1 }),
  },
  many: {
    description: '10,000 tensors of 4 KiB; --size changes their number',
    specs: () => numbered('w', Array(10000).fill([1024])),
  },
};

export type WorkloadName = keyof typeof workloads;
export const workloadNames = Object.keys(workloads) as WorkloadName[];
export const isWorkloadName = (name: string): name is WorkloadName =>
  Object.hasOwn(workloads, name);

export const bytesOf = (state: State): number => totalBytes(Object.values(state));

export function totalBytes(specs: readonly TensorSpec[]): number {
  return specs.reduce((sum, spec) => sum + byteSize(spec), 0);
}

/** Memory has to hold the state, its snapshot, restored and sharded copies, and the target of the memcpy. */
export const largestSize = (): number => Math.floor(machineLimits().memory / 8);

/** A case's size without `--size`: its `usual` one, as far as memory allows. */
export const defaultSize = (usual: number): number => Math.min(usual, largestSize());

/** A workload's leaves. With `bytes`, `many` gets another count and the others other first axes. */
export function leafSpecs(name: WorkloadName, bytes?: number): LeafSpec[] {
  const specs = workloads[name].specs();
  const usual = totalBytes(specs);
  const scaled = (length: number): number => Math.max(1, Math.round(length * factor));
  const factor = (bytes ?? defaultSize(usual)) / usual;
  if (name === 'many') return numbered('w', Array(scaled(specs.length)).fill(specs[0].shape));
  return specs.map((spec) => ({ ...spec, shape: [scaled(spec.shape[0]), ...spec.shape.slice(1)] }));
}

/** Sorted normal samples. Interpolating between them is ten times faster than Box and Muller. */
function normalQuantiles(count: number): Float64Array {
  const sample = (): number =>
    Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  return Float64Array.from({ length: count + 1 }, sample).sort();
}

function fillNormal(
  out: Float32Array,
  quantiles: Float64Array,
  { deviation, squared }: LeafSpec,
): void {
  for (let i = 0; i < out.length; i++) {
    const at = Math.random() * (quantiles.length - 1);
    const below = at | 0;
    const value =
      deviation * (quantiles[below] + (at - below) * (quantiles[below + 1] - quantiles[below]));
    out[i] = squared ? value * value : value;
  }
}

/** Random tensors, no part of which repeats another. */
export function generate(specs: readonly LeafSpec[]): State {
  const quantiles = normalQuantiles(1 << 16);
  const piece = new Float32Array(1 << 16);
  const halves = new Uint16Array(piece.buffer);
  const generateLeaf = (spec: LeafSpec): State[string] => {
    const { shape, dtype } = spec;
    const data = new (dtype === 'float32' ? Float32Array : Uint16Array)(elementCount(shape));
    for (let at = 0; at < data.length; at += piece.length) {
      const values = piece.subarray(0, data.length - at);
      fillNormal(values, quantiles, spec);
      if (dtype === 'float32') data.set(values, at);
      else for (let i = 0; i < values.length; i++) data[at + i] = halves[2 * i + 1];
    }
    return tensor(data, { shape, dtype });
  };
  return Object.fromEntries(specs.map((spec) => [spec.name, generateLeaf(spec)]));
}

export const copyOf = (state: State): State =>
  mapValues(state, ({ data, shape, dtype }) => tensor(data.slice(), { shape, dtype }));

/** The last leaves that make up at most 5% of a state. Cases that freeze the rest change only these. */
export function trainedPart(state: State): State {
  const part: State = {};
  let room = bytesOf(state) / 20;
  for (const [name, leaf] of Object.entries(state).reverse()) {
    if (leaf.data.byteLength > room) continue;
    part[name] = leaf;
    room -= leaf.data.byteLength;
  }
  return part;
}

/** Changes a value in every 256 bytes, and so every chunk, and leaves their distribution alone. */
export function perturb(state: State): void {
  for (const { data } of Object.values(state)) {
    const halves = new Uint16Array(data.buffer, data.byteOffset, data.byteLength / 2);
    for (let i = 0; i < halves.length; i += 128) halves[i] ^= 1 + 7 * Math.random();
  }
}
