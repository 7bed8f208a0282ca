import { randomUUID } from 'node:crypto';
import { CheckpointError } from '../base/error.js';
import { blockOnIndependent, engine } from '../engine/engine.js';
import { Operation, type Outcome, runOperation } from '../engine/operation.js';
import { ServiceWorker } from '../engine/service.js';
import type { ClusterSetup } from './setup.js';

/** The way to the worker thread that talks to the other processes: worker/service.ts. */
export class Link {
  readonly service = `cluster-${randomUUID()}`;
  readonly #worker: ServiceWorker;
  readonly #unfinished = new Set<Promise<unknown>>();
  #nextRound = 0;
  #closed: Promise<void> | undefined;

  constructor(setup: ClusterSetup) {
    this.#worker = new ServiceWorker(
      this.service,
      new URL('worker/service.js', import.meta.url),
      setup,
    );
    process.on('exit', this.#onExit);
  }

  /** Spares the others the wait for the lease. */
  readonly #onExit = (): void =>
    void engine().block(engine().ask(this.service, 'exit', [], []), 'done', 1000);

  /** The number of a call that all processes make, in the same order. */
  nextRound(): number {
    this.checkOpen();
    return this.#nextRound++;
  }

  checkOpen(): void {
    if (this.#closed) throw new CheckpointError('INVALID_ARGUMENT', 'The cluster is closed');
  }

  /** Keeps the worker until the work has ended. */
  follow(work: Promise<unknown>): void {
    const ended = work.catch(() => {}).finally(() => this.#unfinished.delete(ended));
    this.#unfinished.add(ended);
  }

  ask(
    context: string,
    verb: string,
    numbers: readonly number[],
    texts: readonly string[] = [],
  ): Promise<string[]> {
    const reply = runOperation({ context }, (addon) =>
      addon.ask(this.service, verb, texts, numbers),
    );
    this.follow(reply);
    return reply;
  }

  /** For a loop that never yields. No request waits for this thread, or past its deadline. */
  askAndBlock(
    context: string,
    verb: string,
    numbers: readonly number[],
    texts: readonly string[] = [],
  ): string[] {
    this.checkOpen();
    let outcome!: Outcome<string[]>;
    const operation = new Operation<string[]>(
      { context },
      (addon) => addon.ask(this.service, verb, texts, numbers),
      (ended) => {
        outcome = ended;
      },
    );
    blockOnIndependent(operation.handle as number, 'done');
    operation.update();
    if (outcome.error) throw outcome.error;
    return outcome.result;
  }

  close(): Promise<void> {
    this.#closed ??= Promise.all(this.#unfinished)
      .then(() => this.ask('Cannot leave the cluster', 'leave', []))
      .catch(() => {}) // The others then notice the silence.
      .then(() => {
        process.off('exit', this.#onExit);
        this.#worker.stop();
      });
    return this.#closed;
  }
}
