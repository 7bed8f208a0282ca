import { callerError } from '../base/error.js';
import { byteSize, formatSpec } from '../base/shape.js';
import { tensor } from '../base/tensor.js';
import { DeviceTensor } from '../device/device-tensor.js';
import { canLend, engine } from '../engine/engine.js';
import type { Adapted, Loan } from './adapters.js';
import { type ArrayLeaf, toArrayLeaf } from './array-leaf.js';

/** Over all of this thread's saves. */
let heldBytes = 0;

/** What one call has borrowed from frameworks. */
export class Loans {
  /** Whether the call reads lazy tensors, each in its turn. Any other refuses them. */
  readonly takesLazy: boolean;
  readonly #mayHold: boolean;
  readonly #brief: Loan[] = [];
  readonly #held: Loan[] = [];
  #heldBytes = 0;

  /** With `mayHold`, immutable values are kept in place of a copy, up to the memory budget. */
  constructor(mayHold: boolean, { takesLazy = false } = {}) {
    this.takesLazy = takesLazy;
    this.#mayHold = mayHold;
  }

  borrow({ adapter, object, shape, dtype }: Adapted): ArrayLeaf & { readonly held: boolean } {
    const loan = adapter.lend(object);
    this.#brief.push(loan);
    const { data, immutable = false } = loan;
    const leaf = toArrayLeaf(
      'Tensor',
      data instanceof DeviceTensor ? data : tensor(data, { shape, dtype } as object),
    );
    if (formatSpec(leaf) !== formatSpec({ shape, dtype }))
      throw new Error(
        `the adapter ${adapter.name} lent ${formatSpec(leaf)} for ${formatSpec({ shape, dtype })}`,
      );
    const bytes = byteSize(leaf);
    const held =
      this.#mayHold &&
      immutable &&
      !(data instanceof DeviceTensor) &&
      canLend(data) &&
      heldBytes + bytes <= engine().status().settings.memoryBudget;
    if (held) {
      this.#held.push(this.#brief.pop() as Loan);
      this.#heldBytes += bytes;
      heldBytes += bytes;
    }
    return { ...leaf, held };
  }

  /** Gives back what was only to be copied. */
  endBrief(): void {
    for (const loan of this.#brief.splice(0)) release(loan);
  }

  end(): void {
    this.endBrief();
    for (const loan of this.#held.splice(0)) release(loan);
    heldBytes -= this.#heldBytes;
    this.#heldBytes = 0;
  }
}

function release(loan: Loan): void {
  try {
    loan.release?.();
  } catch (error) {
    // That must cost neither the checkpoint nor the other loans.
    process.emitWarning(callerError("An adapter's release() failed", error));
  }
}
