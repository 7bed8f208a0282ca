import { copyBytes } from '../base/dtype.js';
import { groupBy } from '../base/group.js';
import type { TensorSpec } from '../base/shape.js';
import { StoredTensor } from '../checkpoint/handle.js';
import { readTensors } from '../checkpoint/slices.js';
import { LazyTensor } from '../tree/lazy-tensor.js';
import { allocateTensor } from '../tree/leaves.js';
import { Tensor } from '../tree/tensor.js';

type Operand = Tensor | LazyTensor;
/** A Compute fills all of `result`. */
type Compute = (operands: readonly Tensor[], result: ArrayBufferView) => void;

/** The memory that reading a tensor takes. That of the caller's function is unknown. */
function footprintOf(operand: Operand): number {
  if (operand instanceof Tensor) return 0;
  if (operand instanceof ComputedTensor) return operand.footprint;
  return operand instanceof StoredTensor ? operand.type.bytes : Infinity;
}

async function readInTurn(operands: readonly Operand[]): Promise<Tensor[]> {
  const tensors: Tensor[] = [];
  for (const [i, operand] of operands.entries()) {
    const made = operand instanceof Tensor ? operand : await operand.read();
    // The caller's functions may all fill one buffer.
    const mayChange = operand.constructor === LazyTensor && i < operands.length - 1;
    tensors.push(mayChange ? computeNow(made, [], (_, copy) => copyBytes(made.data, copy)) : made);
  }
  return tensors;
}

function computeNow(spec: TensorSpec, operands: readonly Tensor[], compute: Compute): Tensor {
  const result = allocateTensor(spec);
  compute(operands, result.data);
  return result;
}

/** The tensor that `compute` fills: at once, or if any operand is lazy, whenever it is read. */
export function resultFrom(
  spec: TensorSpec,
  operands: readonly Operand[],
  compute: Compute,
): Operand {
  return operands.every((operand) => operand instanceof Tensor)
    ? computeNow(spec, operands, compute)
    : new ComputedTensor(spec, operands, compute);
}

/** A ComputedTensor is a lazy tensor whose operands are known, so that many can be read at once. */
export class ComputedTensor extends LazyTensor {
  readonly footprint: number;
  readonly #operands: readonly Operand[];
  readonly #compute: Compute;

  constructor(spec: TensorSpec, operands: readonly Operand[], compute: Compute) {
    super(spec, async () => computeNow(spec, await readInTurn(operands), compute));
    this.footprint = operands.reduce((sum, one) => sum + footprintOf(one), this.type.bytes);
    this.#operands = operands;
    this.#compute = compute;
  }

  async readInto(result: ArrayBufferView): Promise<void> {
    this.#compute(await readInTurn(this.#operands), result);
  }

  /**
   * Reads what tensors of a finite footprint need, with one read of each checkpoint. Gives the
   * function that computes any of them.
   */
  static async readOperands(
    tensors: readonly ComputedTensor[],
    signal: AbortSignal | undefined,
  ): Promise<(tensor: ComputedTensor) => Tensor> {
    const needed = new Set<Operand>(tensors);
    for (const one of needed)
      if (one instanceof ComputedTensor) for (const operand of one.#operands) needed.add(operand);
    const stored = [...needed].filter((one) => one instanceof StoredTensor);
    const known = new Map<Operand, Tensor>();
    for (const [handle, group] of groupBy(stored, ({ origin }) => origin.handle)) {
      const read = await handle.use((checkpoint) => {
        const { indices } = checkpoint.tree;
        const wanted = group.map(({ shape, dtype, origin }) => ({
          shape,
          dtype,
          array: indices[origin.row],
        }));
        return readTensors(checkpoint, wanted, { signal, mmap: false });
      });
      for (const [i, one] of group.entries()) known.set(one, read[i]);
    }
    const evaluate = (one: Operand): Tensor =>
      one instanceof ComputedTensor
        ? computeNow(one, one.#operands.map(evaluate), one.#compute)
        : (known.get(one) ?? (one as Tensor));
    return evaluate;
  }
}
