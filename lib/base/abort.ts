import { addAbortListener } from 'node:events';

/** Rejects with `failure()` as soon as the signal is aborted. Work that has begun goes on. */
export async function unlessAborted<T>(
  work: () => Promise<T>,
  signal: AbortSignal | undefined,
  failure: () => Error,
): Promise<T> {
  if (signal === undefined) return work();
  if (signal.aborted) throw failure();
  let listening: Disposable | undefined;
  return new Promise<T>((resolve, reject) => {
    listening = addAbortListener(signal, () => reject(failure()));
    work().then(resolve, reject);
  }).finally(() => listening?.[Symbol.dispose]());
}
