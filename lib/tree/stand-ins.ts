import type { Tensor } from '../base/tensor.js';
import type { DeviceTensor } from '../device/device-tensor.js';
import type { ArrayKind } from './node.js';

// These let a checkpoint be written anew without being restored.

/** Is saved as a leaf of the host's of some kind, wherever its bytes are. */
export class ArrayStandIn {
  readonly kind: ArrayKind;
  readonly tensor: Tensor | DeviceTensor;

  constructor(kind: ArrayKind, tensor: Tensor | DeviceTensor) {
    this.kind = kind;
    this.tensor = tensor;
  }
}

/** Is saved as an instance of a class, which need not be registered. */
export class InstanceStandIn {
  readonly name: string;
  readonly state: unknown;

  constructor(name: string, state: unknown) {
    this.name = name;
    this.state = state;
  }
}
