import { BlockList, isIP } from 'node:net';
import { unescape as percentDecode } from 'node:querystring';
import { CheckpointError } from '../base/error.js';

export interface Proxies {
  readonly httpProxy: string;
  readonly httpsProxy: string;
  readonly noProxy: string;
}

/** The proxies in the environment's variables. A name in lower case overrides that in upper case. */
export function proxiesFromEnvironment(): Proxies {
  const read = (name: string): string => process.env[name] ?? process.env[name.toUpperCase()] ?? '';
  return {
    httpProxy: read('http_proxy'),
    httpsProxy: read('https_proxy'),
    noProxy: read('no_proxy'),
  };
}

/** The proxy that leads to an origin, if any. HTTP_PROXY also serves https, unless HTTPS_PROXY is set. */
export function proxyFor(
  origin: URL,
  { httpProxy, httpsProxy, noProxy }: Proxies,
): URL | undefined {
  const proxy = (origin.protocol === 'https:' && httpsProxy) || httpProxy;
  if (proxy === '' || noProxy.split(/[,\s]+/).some((entry) => matches(entry, origin)))
    return undefined;
  const url = /^\w+:\/\//.test(proxy) ? proxy : `http://${proxy}`;
  if (/^https?:/i.test(url) && URL.canParse(url)) return new URL(url);
  // The message leaves the URL out, since it may hold a password.
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    'HTTP_PROXY or HTTPS_PROXY is no valid http:// or https:// URL',
  );
}

/** The host as a socket takes it, without the brackets of an IPv6 address. */
export const hostOf = ({ hostname }: URL): string => hostname.replace(/^\[|\]$/g, '');

export const portOf = ({ port, protocol }: URL): number =>
  Number(port) || (protocol === 'https:' ? 443 : 80);

/** The value of an authorization header for the user and the password in a URL, if it has any. */
export function basicLoginOf({ username, password }: URL): string | undefined {
  if (username + password === '') return undefined;
  const login = Buffer.from(`${percentDecode(username)}:${percentDecode(password)}`);
  return `Basic ${login.toString('base64')}`;
}

/** An entry of NO_PROXY is `*`, a network, or a domain or an address with or without a port. */
function matches(entry: string, origin: URL): boolean {
  if (entry === '*') return true;
  const host = hostOf(origin);
  const [, network = '', bits] = /^(.+)\/(\d+)$/.exec(entry) ?? [];
  const version = isIP(network);
  if (version) {
    if (isIP(host) !== version || Number(bits) > (version === 4 ? 32 : 128)) return false;
    const [family, list] = [version === 4 ? 'ipv4' : 'ipv6', new BlockList()] as const;
    list.addSubnet(network, Number(bits), family);
    return list.check(host, family);
  }
  const [, name = entry, port] = (!isIP(entry) && /^(.+):(\d+)$/.exec(entry)) || [];
  const domain = name.toLowerCase().replace(/^\*?\.|^\*|[[\]]/g, '');
  return (
    domain !== '' &&
    (port === undefined || Number(port) === portOf(origin)) &&
    (host === domain || host.endsWith(`.${domain}`))
  );
}
