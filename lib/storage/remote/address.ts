// Where a connection leads. Addresses are plain data, since they go to the service's thread.

/** How to talk to a server. */
export interface Access {
  readonly url: string;
  /** Sent to the origin of `url`, and to no other. */
  readonly headers: Readonly<Record<string, string>>;
  readonly proxies: { httpProxy: string; httpsProxy: string; noProxy: string };
}

/** `url` is that of a file or a directory. */
export interface WebAddress extends Access {
  readonly kind: 'web';
  /** What the engine calls that file or directory. */
  readonly root: string;
}

/** `url` is the Hub's endpoint. */
export interface HubAddress extends Access {
  readonly kind: 'hub';
  readonly type: 'models' | 'datasets' | 'spaces';
  /** `owner/name`. */
  readonly repository: string;
  readonly revision: string;
  /** The path within the repository, or '' for all of it. */
  readonly root: string;
  /** The repository's own directory in the cache. */
  readonly cache: string;
}

export type Address = WebAddress | HubAddress;

export const encodePath = (name: string): string =>
  name.split('/').map(encodeURIComponent).join('/');

/** As curl and Node read them. */
export function proxiesFromEnvironment(): Access['proxies'] {
  const read = (name: string): string => process.env[name] ?? process.env[name.toUpperCase()] ?? '';
  return {
    httpProxy: read('http_proxy'),
    httpsProxy: read('https_proxy'),
    noProxy: read('no_proxy'),
  };
}
