import { unescape as percentDecode } from 'node:querystring';
import { threadId } from 'node:worker_threads';
import { warn } from '../base/diagnostics.js';
import { CheckpointError } from '../base/error.js';
import { redactLocation } from '../base/text.js';
import { runOperation } from '../engine/operation.js';
import { ServiceWorker } from '../engine/service.js';
import {
  type Connection,
  type HandleRead,
  isRequest,
  type Location,
  resolveLocation,
} from '../storage/location.js';
import { basicLoginOf, proxiesFromEnvironment } from '../transport/proxies.js';
import {
  type Address,
  type HubAddress,
  lastCommitOf,
  parseHubUrl,
  splitAtFolder,
  type WebAddress,
} from './address.js';
import { HubCache } from './hub-cache.js';

/**
 * The name of this thread's service. Each thread has its own, since a worker keeps the state of its
 * connections.
 */
const service = `remote-${threadId}`;
let worker: ServiceWorker | undefined;
let lastConnection = 0;

export async function connectRemote(source: Location | Request): Promise<Connection> {
  const text = isRequest(source) ? source.url : String(source);
  const headers = isRequest(source) ? Object.fromEntries(source.headers) : {};
  if (!/^hf:/i.test(text)) {
    const address = parseWebUrl(text, headers);
    return connectService(redactLocation(address.url), address);
  }
  const address = parseHubUrl(text, headers);
  const name = redactLocation(text);
  return address.isOffline ? connectOffline(name, address) : connectService(name, address);
}

/** The cache's listing shows which files of a folder are missing. Without one, the folder is read as it is. */
function connectOffline(name: string, address: HubAddress): Connection | Promise<Connection> {
  const refusal = (problem: string): CheckpointError =>
    new CheckpointError(
      'NOT_FOUND',
      `Cannot read ${name}: offline mode is on, and ${address.cache} ${problem}`,
    );
  const commit = lastCommitOf(address);
  const cache = commit === undefined ? undefined : new HubCache(address.cache, commit);
  const entry = cache?.entryAt(address.root);
  if (cache === undefined || entry === undefined)
    throw refusal('does not hold it. Restore all of it once without HF_HUB_OFFLINE');
  if (entry.isFolder && cache.hasListings)
    return connectService(name, { ...address, revision: cache.commit });
  if (entry.isFolder && !cache.holdsModelOf(address.root))
    throw refusal('may hold only files of it that were asked for by name. Give the path of one');
  return { name, path: resolveLocation(entry.path) };
}

function parseWebUrl(text: string, headers: Record<string, string>): WebAddress {
  // The message leaves the URL out, since it may hold a password.
  if (!/^https?:/i.test(text) || !URL.canParse(text))
    throw new CheckpointError('INVALID_ARGUMENT', 'The URL is no valid http:// or https:// URL');
  const url = new URL(text);
  const authorization = basicLoginOf(url);
  Object.assign(url, { username: '', password: '', hash: '' });
  const last = url.pathname.split('/').findLast((part) => part !== '') ?? url.hostname;
  return {
    kind: 'web',
    url: url.href,
    root: percentDecode(splitAtFolder(last)[1]).replace(/[/\0]|^\.{0,2}$/g, '_'),
    headers: { ...(authorization && { authorization }), ...headers },
    proxies: proxiesFromEnvironment(),
  };
}

async function connectService(name: string, address: Address): Promise<Connection> {
  if (!worker?.alive) worker = new ServiceWorker(service, new URL('service.js', import.meta.url));
  // The host comes first in the path, since the engine divides its permits and its memory by that part.
  const top = `remote://${new URL(address.url).host}/${service}/${++lastConnection}`;
  const ask = (verb: string, ...texts: string[]): Promise<string[]> =>
    runOperation({ context: `Cannot read ${name}` }, (addon) =>
      addon.service.ask(service, verb, [top, ...texts], []),
    );
  await ask('connect', JSON.stringify(address));
  let closing: Promise<unknown> | undefined;
  /** The latest time that the worker has told. Whatever a new read fetches comes after it. */
  let workerTime = 0;
  /** The requests that end reads. A whole read waits for them, or one could overtake and end it. */
  let ending = Promise.resolve();
  /** The reads under way, oldest first. The first is the opening, or the whole of a call with no handle. */
  const opening = { since: 0 };
  const reads = new Set([opening]);

  async function finish(since: number): Promise<void> {
    for (const warning of await ask('finish', String(since))) warn('IO', `${name}: ${warning}`);
  }

  function beginRead(isWhole: boolean): HandleRead | undefined {
    // A commit of the Hub cannot change, and only whole reads are checked and cached.
    if (address.kind === 'hub' && !isWhole) return undefined;
    const read = { since: workerTime };
    reads.add(read);
    return {
      confirm: async () =>
        void (await (isWhole ? finish(read.since) : ask('confirm', String(read.since)))),
      end() {
        reads.delete(read);
        const [oldest] = reads;
        const ended = ask('endRead', String(oldest?.since ?? workerTime), String(!oldest)).then(
          ([time]) => {
            workerTime = Math.max(workerTime, Number(time));
          },
          () => {}, // The connection has ended.
        );
        ending = ending.then(() => ended);
        return ended;
      },
    };
  }

  return {
    name,
    path: address.root === '' ? top : `${top}/${address.root}`,
    ...(address.kind === 'web' && {
      nameUrls: async (urls) => void (await ask('nameUrls', JSON.stringify([...urls]))),
    }),
    async endOpening() {
      const [isUnversioned] = await ask('endOpening');
      reads.delete(opening);
      return { isUnversioned: isUnversioned === 'true' };
    },
    beginRead,
    async expectWholeRead(isSure = true) {
      await ending;
      await ask('expectWholeRead', String(isSure));
    },
    finish: () => finish(0),
    async close() {
      // If the worker has died, its connections have ended with it.
      closing ??= ask('close').catch(() => {});
      await closing;
    },
  };
}
