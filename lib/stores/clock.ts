import type { HttpRequest } from '../transport/exchange.js';
import type { Reply } from '../transport/reply.js';
import type { Attempt } from '../transport/transport.js';

/** S3 and Azure allow a signature's time to be 15 minutes off. A third of that is taken as a wrong clock. */
const SKEW_MS = 300_000;

/** A StoreClock dates signatures, by the store's own time once ours has proved wrong. */
export class StoreClock {
  /** How far the store's clock is ahead of ours. */
  #skewMs = 0;

  /** Sends the request that `sign` makes for the time. `wasSkewed` says that the store had another. */
  async send(
    attempt: Attempt,
    sign: (now: number) => HttpRequest,
  ): Promise<{ reply: Reply; wasSkewed: boolean }> {
    const usedMs = this.#skewMs;
    const reply = await attempt.send(sign(Date.now() + usedMs));
    const skewMs = Date.parse(reply.header('date') ?? '') - Date.now();
    const wasSkewed = Math.abs(skewMs - usedMs) >= SKEW_MS;
    if (wasSkewed) this.#skewMs = skewMs;
    return { reply, wasSkewed };
  }
}
