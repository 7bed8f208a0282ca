// What the caller's thread tells the cluster's worker thread.

/**
 * These options say how to reach [etcd](docs/coordination.md#coordinators). Certificates and keys
 * are the contents of PEM files, and are for `etcds://`.
 */
export interface EtcdOptions {
  /** The authority that signed the server's certificate. By default, Node's own list is used. */
  readonly ca?: string | Uint8Array;
  /** The client's certificate. */
  readonly cert?: string | Uint8Array;
  /** The key of the client's certificate. */
  readonly key?: string | Uint8Array;
  /** The user to log in as. */
  readonly username?: string;
  /** That user's password. */
  readonly password?: string;
  /**
   * Whether the primary compacts etcd's history, which would otherwise fill its quota. That drops old
   * revisions of all keys, not only of this cluster's. By default it does.
   */
  readonly compact?: boolean;
}

export interface EtcdAddress extends EtcdOptions {
  /** The members' addresses, each as `host:port`. */
  readonly hosts: readonly string[];
  readonly tls: boolean;
  readonly prefix: string;
}

export interface ClusterSetup {
  /** A directory, or etcd. */
  readonly coordinator: string | EtcdAddress;
  readonly rank: number;
  readonly primary: number;
  readonly ranks: readonly number[];
  /** The ids of this process's devices. */
  readonly devices: readonly string[];
  /** What all processes must have in common, in words. */
  readonly terms: string;
  readonly timeoutMs: number;
  readonly leaseMs: number;
  /** Shared memory, with the counters below for each open manager. */
  readonly counters: BigInt64Array;
}

export const MAX_MANAGERS = 1024;
export const COUNTERS_PER_MANAGER = 3;
/** The last step that the training loop has offered. */
export const OFFERED = 0;
/** How many polls this process has voted in. */
export const POLLS = 1;
/** The last step that a follower may offer without asking: once the primary is gone, the last that it got to. */
export const HORIZON = 2;

/** Why one process asks all processes to save. */
export type Reason = 'time' | 'preemption';

/** A Decision has all processes save the first step that they offer at or after `from`. */
export interface Decision {
  readonly reason: Reason;
  readonly from: number;
}
