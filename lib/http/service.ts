// The requests of native/storage/remote_source.cc and of connect.ts, on a worker thread.

import { unlessAborted } from '../base/abort.js';
import { CheckpointError } from '../base/error.js';
import type { Serve, ServiceReply, ServiceRequest } from '../engine/service.js';
import { enginePath } from '../storage/local-path.js';
import type { Address } from './address.js';
import { HubRepository } from './hub.js';
import type { Entry, Remote, RemoteFile } from './remote.js';
import { WebSite } from './web-site.js';

/** An entry as a `FileInfo::Kind` and a size. */
function describe(entry: Entry): ServiceReply {
  if (typeof entry !== 'object') return { numbers: [entry === undefined ? 0 : 1, 0] };
  return { numbers: [2, entry.size], texts: entry.localPath ? [enginePath(entry.localPath)] : [] };
}

async function serve(remote: Remote, name: string, request: ServiceRequest): Promise<ServiceReply> {
  switch (request.verb) {
    case 'stat':
      return describe(await remote.find(name));
    case 'locate':
      return describe(await remote.locate(name));
    case 'list':
      return { texts: await remote.list(name) };
    case 'read': {
      const [start] = request.numbers;
      const file = (await remote.find(name)) as RemoteFile;
      await file.read(start, start + request.outputSize, (offset, bytes) => {
        if (!request.signal.aborted) request.write(offset - start, bytes);
      });
      return {};
    }
    case 'nameUrls':
      remote.nameUrls?.(JSON.parse(request.texts[1]));
      return {};
    case 'expectWholeRead':
      await remote.expectWholeRead?.(request.texts[1] === 'true');
      return {};
    case 'endOpening':
      return { texts: [String(await remote.endOpening())] };
    case 'confirm':
      await remote.confirm?.(Number(request.texts[1]));
      return {};
    case 'finish':
      return { texts: await remote.finish(Number(request.texts[1])) };
    case 'endRead':
      remote.endRead(Number(request.texts[1]), request.texts[2] === 'true');
      return { texts: [String(performance.now())] };
    default:
      throw new Error(`No request is called ${request.verb}`);
  }
}

const aborted = (): Error => new CheckpointError('ABORTED', 'it was aborted');

export default function start(): Serve {
  const remotes = new Map<string, Remote>();
  return async (request) => {
    const [_scheme, _empty, _host, _service, connection, ...parts] = request.texts[0].split('/');
    const remote = remotes.get(connection);
    if (request.verb === 'connect') {
      const address: Address = JSON.parse(request.texts[1]);
      remotes.set(
        connection,
        address.kind === 'hub' ? new HubRepository(address) : new WebSite(address),
      );
    } else if (request.verb === 'close') {
      remotes.delete(connection);
      await remote?.close();
    } else if (remote === undefined) {
      throw new CheckpointError('IO', 'the connection has ended');
    } else {
      const name = parts.filter((part) => part !== '' && part !== '.').join('/');
      // An abort does not wait for the server. The work goes on, since other reads may share it.
      return unlessAborted(() => serve(remote, name, request), request.signal, aborted);
    }
    return {};
  };
}
