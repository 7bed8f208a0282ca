// The thread of a ServiceWorker.
import { workerData } from 'node:worker_threads';
import { callEngine, engine } from './engine.js';
import { failureOf, type Serve, type ServiceSetup } from './service.js';

const { name, worker, module, data } = workerData as ServiceSetup;
engine().watchWorker(name, worker);
// The parent would hear of it too, but only on its event loop.
process.on('uncaughtExceptionMonitor', (error) =>
  engine().retireWorker(name, worker, failureOf(error)),
);

async function answer(serve: Serve, number: number): Promise<void> {
  const fields = engine().takeRequest(name, worker, number);
  if (fields === undefined) return;
  const copy = (verb: 'readInput' | 'writeOutput', offset: number, bytes: Uint8Array): void => {
    if (!callEngine('Cannot copy', (addon) => addon[verb](name, number, offset, bytes)))
      throw new Error('the request has ended');
  };
  try {
    const reply = await serve({
      ...fields,
      read(offset = 0, size = fields.inputSize - offset) {
        const bytes = Buffer.allocUnsafeSlow(size);
        copy('readInput', offset, bytes);
        return bytes;
      },
      write: (offset, bytes) => copy('writeOutput', offset, bytes),
    });
    engine().answerRequest(name, number, reply.texts ?? [], reply.numbers ?? [], reply.bytes);
  } catch (error) {
    engine().failRequest(name, number, failureOf(error));
  }
}

const serve: Serve = await (await import(module)).default(data);
engine().attachWorker(name, worker, (number) => void answer(serve, number));
