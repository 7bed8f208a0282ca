import { channel } from 'node:diagnostics_channel';

/** docs/manager.md lists what each message holds. */
export const events = {
  saveStart: channel('tensorkeep:save:start'),
  saveEnd: channel('tensorkeep:save:end'),
  restoreEnd: channel('tensorkeep:restore:end'),
  prune: channel('tensorkeep:prune'),
};
