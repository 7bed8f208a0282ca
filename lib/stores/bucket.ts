import { CheckpointError } from '../base/error.js';
import type { ServiceReply, ServiceRequest } from '../engine/service.js';
import { proxiesFromEnvironment } from '../transport/proxies.js';
import { Transport } from '../transport/transport.js';
import { Conditions } from './conditions.js';
import { explain } from './errors.js';
import { lookUp, readRange } from './reads.js';
import type { StoreOptions } from './settings.js';
import type { Body, Call, ObjectInfo, Service, Store, WriteResult } from './store.js';

/** The words that continue "cannot ..." in an error, for each verb. */
const WORDS: Readonly<Record<string, string>> = {
  head: 'look up',
  get: 'read',
  put: 'write',
  copy: 'copy to',
  list: 'list',
  delete: 'remove',
  deleteReplaced: 'remove',
  beginUpload: 'create',
  uploadPart: 'write',
  finishUpload: 'finish',
  abortUploads: 'abort the upload of',
};

export function splitUrl(url: string): { scheme: string; bucket: string; key: string } {
  const [scheme, , bucket, ...parts] = url.split('/');
  return { scheme: scheme.slice(0, -1), bucket, key: parts.join('/') };
}

/** A Bucket answers the requests of native/storage/service_store.cc from a Store. */
export class Bucket {
  readonly #root: string;
  readonly #configurer: string;
  readonly #store: Store;
  readonly #transport: Transport;
  readonly #conditions: Conditions;

  constructor(service: Service, scheme: string, name: string, given: StoreOptions) {
    const options = { ...service.defaults?.(), ...given };
    const { configurer } = service;
    this.#root = `${scheme}://${name}/`;
    this.#configurer = configurer;
    this.#store = service.open(name, options);
    const proxies = proxiesFromEnvironment();
    this.#transport = new Transport({ ...options, proxies, expectsServer: true });
    const variable = `TENSORKEEP_${scheme.toUpperCase()}_SINGLE_WRITER`;
    const refusal = (what: string): CheckpointError =>
      new CheckpointError(
        'UNSUPPORTED',
        `cannot write to ${scheme}://${name}: the store ${what} (If-None-Match and If-Match), so two writers could destroy each other's checkpoints. If no other process writes there, say so with ${configurer.slice(0, -1)}{ singleWriter: true }) or ${variable}=1`,
      );
    const isSingleWriter = options.singleWriter ?? process.env[variable] === '1';
    this.#conditions = new Conditions(this.#store, name, isSingleWriter ? undefined : refusal);
  }

  async answer(request: ServiceRequest): Promise<ServiceReply> {
    const { verb, numbers } = request;
    const [, url, ...texts] = request.texts;
    const store = this.#store;
    const call = this.#callFor(request, url);
    switch (verb) {
      case 'head':
        return this.#describe([call.key === '' ? undefined : await lookUp(store, call)]);
      case 'get':
        return this.#describe([
          await readRange(store, call, { offset: numbers[0], into: request.bytes() }),
        ]);
      case 'put': {
        const [writer, etag] = texts;
        const condition = await this.#conditions.for(call, etag);
        return outcome(
          condition && (await store.put(call, bodyOf(request), { writer, ...condition })),
        );
      }
      case 'copy': {
        const [from, writer, etag] = texts;
        const condition = await this.#conditions.for(call, etag, 'copies');
        const source = { ...splitUrl(from), size: numbers[0] };
        return outcome(condition && (await store.copy(call, source, { writer, ...condition })));
      }
      case 'list': {
        const { objects, next } = await store.list(call, texts[0] !== '', texts[1]);
        // Directory buckets list in no order, and the engine compares one listing with the next.
        const found = this.#describe(objects.toSorted((a, b) => (a.key < b.key ? -1 : 1)));
        return { ...found, texts: [...found.texts, next] };
      }
      case 'delete':
      case 'deleteReplaced': {
        const condition = await this.#conditions.for(call, texts[0] || undefined);
        if (condition) await store.delete(call, condition.ifEtag, verb === 'deleteReplaced');
        return {};
      }
      case 'beginUpload':
        return { texts: [await store.beginUpload(call)] };
      case 'uploadPart':
        return {
          texts: [await store.uploadPart(call, texts[0], numbers[1], bodyOf(request), numbers[2])],
        };
      case 'finishUpload':
        return outcome({ isWritten: await store.finishUpload(call, texts[0], texts.slice(1)) });
      case 'abortUploads':
        await store.abortUploads(call);
        return {};
      default:
        throw new Error(`No request is called ${verb}`);
    }
  }

  #callFor({ verb, signal }: ServiceRequest, url: string): Call {
    const circumstances = { what: `${WORDS[verb]} ${url}`, configurer: this.#configurer };
    return {
      key: url.slice(this.#root.length),
      retry: (work, patience) =>
        this.#transport.retry(work, {
          patience,
          signal,
          explain: (error, tries) =>
            explain(error, { ...circumstances, tries, secrets: this.#store.secrets }),
        }),
    };
  }

  /** The engine takes three texts and two numbers for each object. */
  #describe(found: readonly (ObjectInfo | undefined)[]): Required<ServiceReply> {
    const objects = found.filter((object) => object !== undefined);
    return {
      texts: objects.flatMap(({ key, etag, writer = '' }) => [this.#root + key, etag, writer]),
      numbers: objects.flatMap(({ size, ageMs }) => [size, ageMs]),
    };
  }
}

/** The request's bytes, with the checksum that the engine took of them. */
function bodyOf(request: ServiceRequest): Body {
  const checksum = Buffer.allocUnsafe(4);
  checksum.writeUInt32BE(request.numbers[0]);
  return { bytes: request.bytes(), crc32c: checksum.toString('base64') };
}

const outcome = (result: WriteResult | undefined): ServiceReply => ({
  numbers: [Number(result?.isWritten ?? false), Number(result?.wasRepeated ?? false)],
});
