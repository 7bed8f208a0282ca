// The thread of a ServiceWorker.
import { workerData } from 'node:worker_threads';
import { callEngine, engine } from './engine.js';
import { failureOf, type Serve, type ServiceSetup } from './service.js';

/** Fewer bytes are copied sooner than lent. */
const MIN_LENT_BYTES = 4096;

const { name, worker, module, data } = workerData as ServiceSetup;
const serving: Promise<Serve> = import(module).then((loaded) => loaded.default(data));
engine().service.attachWorker(name, worker, (number) => void answer(number));
// The parent would hear of it too, but only on its event loop.
process.on('uncaughtExceptionMonitor', (error) =>
  engine().service.retireWorker(name, worker, failureOf(error)),
);

/** The requests that are being served. */
const running = new Map<number, AbortController>();

async function answer(number: number): Promise<void> {
  const serve = await serving;
  const { service } = engine();
  const fields = service.takeRequest(name, worker, number);
  if (fields === undefined) return;
  const known = running.get(number);
  const aborting = known ?? new AbortController();
  if (fields.isAborted) aborting.abort();
  if (known) return;
  running.set(number, aborting);

  const copy = (offset: number, bytes: Uint8Array): void => {
    if (!callEngine('Cannot copy', () => service.copyRequestBytes(name, number, offset, bytes)))
      throw new Error('the request has ended');
  };
  let lent: ArrayBuffer | undefined;
  /** Stands in for the engine's memory where that cannot be lent. */
  let own: Uint8Array | undefined;
  const bytes = (): Uint8Array => {
    const size = fields.inputSize || fields.outputSize;
    if (!own && size >= MIN_LENT_BYTES) lent ??= service.lendRequestBytes(name, number);
    if (lent) return new Uint8Array(lent);
    if (own) return own;
    own = Buffer.allocUnsafe(size).fill(0);
    if (fields.inputSize > 0) copy(0, own);
    return own;
  };
  try {
    const { signal } = aborting;
    const { texts = [], numbers = [] } = await serve({ ...fields, signal, bytes, write: copy });
    if (own && fields.outputSize > 0) copy(0, own);
    service.answerRequest(name, number, { texts, numbers }, lent);
  } catch (error) {
    service.answerRequest(name, number, failureOf(error), lent);
  } finally {
    running.delete(number);
  }
}

// A failure to start is then an uncaught exception, which retires the worker.
await serving;
