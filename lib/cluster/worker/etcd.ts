import { rootCertificates } from 'node:tls';
import type * as Etcd from 'etcd3';
import { CheckpointError } from '../../base/error.js';
import type { ClusterSetup, EtcdAddress } from '../setup.js';
import type { Coordinator, Listener } from './coordinator.js';

async function loadClient(): Promise<typeof Etcd> {
  try {
    return await import('etcd3');
  } catch (cause) {
    throw new CheckpointError(
      'UNSUPPORTED',
      'an etcd:// coordinator needs the package etcd3; run npm install etcd3',
      { cause },
    );
  }
}

/** A key for each process, under a lease of its own. */
export class EtcdCoordinator implements Coordinator {
  readonly name: string;
  readonly #address: EtcdAddress;
  readonly #setup: ClusterSetup;
  readonly #library: typeof Etcd;
  readonly #client: Etcd.Etcd3;
  #lease: string | undefined;
  /** Starts a new watch, if the last watch has broken. */
  #rewatch: (() => Promise<void>) | undefined;
  #cancelWatch = (): void => {};

  static async connect(address: EtcdAddress, setup: ClusterSetup): Promise<EtcdCoordinator> {
    return new EtcdCoordinator(await loadClient(), address, setup);
  }

  private constructor(library: typeof Etcd, address: EtcdAddress, setup: ClusterSetup) {
    const {
      hosts,
      tls,
      ca = rootCertificates.join('\n'),
      cert,
      key,
      username,
      password = '',
    } = address;
    const bytes = (pem: string | Uint8Array | undefined): Buffer | undefined =>
      pem ? Buffer.from(pem as string) : undefined;
    const deadline = (): { deadline: number } => ({ deadline: Date.now() + this.#callMs });
    this.name = `etcd at ${hosts.join(', ')}`;
    this.#address = address;
    this.#setup = setup;
    this.#library = library;
    this.#client = new library.Etcd3({
      hosts: hosts.map((host) => `${tls ? 'https' : 'http'}://${host}`),
      credentials: tls
        ? { rootCertificate: bytes(ca) as Buffer, certChain: bytes(cert), privateKey: bytes(key) }
        : undefined,
      auth: username === undefined ? undefined : { username, password, callOptions: deadline },
      defaultCallOptions: ({ isStream }) => (isStream ? {} : deadline()),
      grpcOptions: { 'grpc.max_reconnect_backoff_ms': 1000, 'grpc.max_receive_message_length': -1 },
    });
  }

  get #callMs(): number {
    return Math.max(this.#setup.leaseMs / 3, 1000);
  }

  async watch(ranks: readonly number[], listener: Listener): Promise<void> {
    const rankOf = new Map(ranks.map((rank) => [this.#keyOf(rank), rank]));
    // The primary watches the keys of all ranks, and a follower only the primary's.
    const key = Buffer.from(
      ranks.length === 1 ? this.#keyOf(ranks[0]) : `${this.#address.prefix}rank-`,
    );
    const range = {
      key,
      range_end: ranks.length === 1 ? undefined : Buffer.from(`${this.#address.prefix}rank.`),
    };
    const { kvs, header } = await this.#call(() => this.#client.kv.range(range));
    const found = new Map(kvs.map((entry) => [String(entry.key), String(entry.value)]));
    for (const [name, rank] of rankOf) listener(rank, found.get(name));

    const stream = await this.#call(() => this.#client.watchClient.watch());
    const broken = (): void => {
      if (this.#cancelWatch === cancel) this.#rewatch = () => this.watch(ranks, listener);
    };
    const cancel = (): void => stream.cancel();
    const cancelLast = this.#cancelWatch;
    this.#cancelWatch = cancel;
    this.#rewatch = undefined;
    cancelLast();
    stream.on('error', broken).on('end', broken);
    stream.on('data', ({ canceled, events }) => {
      if (canceled) broken();
      for (const { type, kv } of events) {
        const rank = rankOf.get(String(kv.key));
        if (rank !== undefined) listener(rank, type === 'Put' ? String(kv.value) : undefined);
      }
    });
    stream.write({
      create_request: { ...range, start_revision: String(BigInt(header.revision) + 1n) },
    });
  }

  async publish(text: string): Promise<void> {
    const TTL = Math.ceil(this.#setup.leaseMs / 1000);
    this.#lease ??= (await this.#call(() => this.#client.leaseClient.leaseGrant({ TTL }))).ID;
    const entry = {
      key: Buffer.from(this.#keyOf(this.#setup.rank)),
      value: Buffer.from(text),
      lease: this.#lease,
    };
    await this.#call(() => this.#client.kv.put(entry)).catch((error) => {
      if (error instanceof this.#library.EtcdLeaseInvalidError) this.#lease = undefined;
      throw error;
    });
  }

  async renew(text: string): Promise<void> {
    if (this.#lease !== undefined && !(await this.#keepAlive(this.#lease))) this.#lease = undefined;
    if (this.#lease === undefined) await this.publish(text);
    await this.#rewatch?.();
  }

  close(): void {
    this.#client.close();
  }

  #keyOf(rank: number): string {
    return `${this.#address.prefix}rank-${rank}`;
  }

  /** Renews a lease. Gives false if the lease has already expired. */
  async #keepAlive(ID: string): Promise<boolean> {
    const stream = await this.#client.leaseClient.leaseKeepAlive({
      deadline: Date.now() + this.#callMs,
    });
    return new Promise((resolve, reject) => {
      stream.on('error', reject).on('end', () => reject(new Error('it has closed the connection')));
      stream.on('data', ({ TTL }) => {
        resolve(Number(TTL) > 0);
        stream.end();
      });
      stream.write({ ID });
    });
  }

  async #call<T>(call: () => Promise<T>): Promise<T> {
    try {
      return await call();
    } catch (error) {
      const { message } = error as Error;
      const library = this.#library;
      // gRPC reports a failed TLS handshake like a server that is down.
      if (this.#address.tls && error instanceof library.GRPCUnavailableError)
        throw new Error(
          `no connection; is it running, and do etcd.ca and etcd.cert fit it? ${message}`,
        );
      const isRefused =
        error instanceof library.EtcdAuthenticationFailedError ||
        error instanceof library.EtcdPermissionDeniedError ||
        // A server that wants a user name answers so to the first request without one.
        (error instanceof library.GRPCInvalidArgumentError &&
          this.#address.username === undefined &&
          this.#lease === undefined);
      if (!isRefused) throw error;
      throw new CheckpointError(
        'IO',
        `${this.name} and this process do not accept each other; check the option etcd: ${message}`,
      );
    }
  }
}
