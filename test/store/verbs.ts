import { explain } from '../../dist/lib/stores/errors.js';
import { lookUp, readRange } from '../../dist/lib/stores/reads.js';
import { Transport } from '../../dist/lib/transport/transport.js';
import { crc32c } from './gcs-imitation.js';

const modules = { 's3:': 's3', 'gs:': 'gcs', 'az:': 'azure' };

/** The verbs of the Store for a URL, on the names below that URL. */
export async function openStore(url, options = {}) {
  const { protocol, host: bucket, pathname } = new URL(url);
  const { default: service } = await import(`../../dist/lib/stores/${modules[protocol]}.js`);
  const store = service.open(bucket, options);
  const transport = new Transport({ proxies: { httpProxy: '', httpsProxy: '', noProxy: '' } });
  const top = `${pathname.slice(1)}/`;
  const at = (name) => ({
    key: top + name,
    retry: (work) =>
      transport.retry(work, {
        explain: (error, tries) => explain(error, { what: name, tries, secrets: store.secrets }),
      }),
  });
  const bodyOf = (bytes) => ({ bytes, crc32c: crc32c(bytes) });
  return {
    head: (name) => lookUp(store, at(name)),
    async get(name, offset, size) {
      const into = new Uint8Array(size);
      const found = await readRange(store, at(name), { offset, into });
      return found && { ...found, bytes: into.slice(0, found.size - offset) };
    },
    put: async (name, bytes, how = {}) =>
      (await store.put(at(name), bodyOf(bytes), { writer: '', ...how })).isWritten,
    async copy(from, size, name, how = {}) {
      const source = { bucket, key: top + from, size };
      return (await store.copy(at(name), source, { writer: '', ...how })).isWritten;
    },
    remove: (name, ifEtag) => store.delete(at(name), ifEtag),
    async list(prefix, isShallow) {
      const all = [];
      for (let page = ''; page !== undefined; ) {
        const { objects, next } = await store.list(at(prefix), isShallow, page);
        all.push(...objects.map((object) => ({ ...object, name: object.key.slice(top.length) })));
        page = next || undefined;
      }
      return all.sort((a, b) => (a.name < b.name ? -1 : 1));
    },
    /** Sends the parts, and gives the function that finishes the upload. */
    async upload(name, parts) {
      const [id, receipts] = [await store.beginUpload(at(name)), []];
      let offset = 0;
      for (const bytes of parts) {
        receipts.push(
          await store.uploadPart(at(name), id, receipts.length + 1, bodyOf(bytes), offset),
        );
        offset += bytes.length;
      }
      return () => store.finishUpload(at(name), id, receipts);
    },
  };
}
