import { type Memory, type Relay, readEach } from '../device/backend.js';
import type { Saved } from '../engine/binding.js';
import { engine } from '../engine/engine.js';
import type { Operation } from '../engine/operation.js';
import { failureOf } from '../engine/service.js';

export interface LateShard {
  readonly relay: Relay;
  readonly memory: Memory;
}

/** Has relays copy the shards now, hands the copies to the save when they arrive, and keeps them until it ends. */
export function supplyLater(save: Operation<Saved>, shards: readonly LateShard[]): void {
  if (shards.length === 0 || save.outcome) return;
  let hasArrived = false;
  // Destroying a device unmaps its copies. If the engine has them, the save must end first; if not, it fails.
  const beforeLoss = (): void => {
    if (hasArrived) save.blockUntil('done');
    else
      save.abort({
        code: 'IO',
        message: 'the GPU device was destroyed before its tensors were read',
      });
  };
  const readback = readEach(
    shards,
    ({ relay }) => relay,
    (relay, own) =>
      relay.read(
        own.map(({ memory }) => memory),
        beforeLoss,
      ),
  );
  save.whenDone(readback.release);
  readback.views.then(
    (views) => {
      hasArrived = true;
      if (save.handle !== undefined) engine().supply(save.handle, views);
    },
    (error) => save.abort(failureOf(error)),
  );
}
