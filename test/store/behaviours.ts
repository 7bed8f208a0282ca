// What other stores do differently, by their documentation or by public reports, as rules for the
// proxy. These are imitations: none of those services is reached.

const isWrite = ({ method, url }) =>
  (method === 'PUT' && !url.includes('partNumber=')) ||
  (method === 'POST' && url.includes('uploadId='));
const isConditional = ({ headers }) => 'if-match' in headers || 'if-none-match' in headers;
const queryOf = ({ url }) => new URL(url, 'http://store').searchParams;

/** Each makes a new rule. */
export const behaviours = {
  'Ceph RGW, DigitalOcean Spaces: a quoted ETag in If-Match never matches': () => (request) => {
    const etag = request.headers['if-match'];
    if (!etag || !isWrite(request)) return undefined;
    if (etag.startsWith('"')) return { status: 412, code: 'PreconditionFailed' };
    return { passWith: { ...request.headers, 'if-match': `"${etag}"` } };
  },

  'S3 Express One Zone: prefixes end in a slash, and listings have no order': () => (request) => {
    const query = queryOf(request);
    const prefix = query.get('prefix');
    if (prefix && !prefix.endsWith('/')) return { status: 400, code: 'InvalidRequest' };
    if (!query.has('list-type')) return undefined;
    return (xml) => {
      const objects = xml.match(/<Contents>.*?<\/Contents>/gs)?.sort(() => Math.random() - 0.5);
      return xml.replace(/<Contents>.*?<\/Contents>/gs, () => objects.pop());
    };
  },

  'Cloudflare R2: parts have one size, and a key takes one write a second': () => {
    const [partSizes, writtenAt] = [new Map(), new Map()];
    return (request) => {
      const [upload, part] = ['uploadId', 'partNumber'].map((name) => queryOf(request).get(name));
      const sizes = partSizes.get(upload) ?? [];
      if (part) partSizes.set(upload, Object.assign(sizes, { [part - 1]: request.size }));
      if (upload && request.method === 'POST' && new Set(sizes.slice(0, -1)).size > 1)
        return { status: 400, code: 'InvalidPart' };
      if (!isWrite(request)) return undefined;
      const [key] = request.url.split('?');
      if (Date.now() - writtenAt.get(key) < 1000) return { status: 429, code: 'TooManyRequests' };
      writtenAt.set(key, Date.now());
    };
  },

  'Amazon S3: a signature is refused if its time is 15 minutes off': () => (request) => {
    // Behind, since ahead the real store's objects would look older than their leases.
    const now = new Date(Date.now() - 20 * 60_000);
    const signedAt = request.headers['x-amz-date'].replace(
      /(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)/,
      '$1-$2-$3T$4:$5:',
    );
    const headers = { date: now.toUTCString() };
    if (Math.abs(Date.parse(signedAt) - now) > 15 * 60_000)
      return { status: 403, code: 'RequestTimeTooSkewed', headers };
    return { passWith: request.headers, headers };
  },

  'Amazon S3: an upload may end with an error in a 200, and a condition with a 409': () => {
    const failed = new Set();
    return (request) => {
      if (failed.has(request.url) || !isWrite(request)) return undefined;
      failed.add(request.url);
      if (request.method === 'POST') return { status: 200, code: 'InternalError' };
      if (isConditional(request)) return { status: 409, code: 'ConditionalRequestConflict' };
    };
  },
};

/** Stores on which a second writer could not be kept out. */
export const withoutConditions = {
  ignores: (request) => {
    const { 'if-match': _etag, 'if-none-match': _none, ...passWith } = request.headers;
    return isConditional(request) ? { passWith } : undefined;
  },
  refuses: (request) =>
    isConditional(request) ? { status: 501, code: 'NotImplemented' } : undefined,
};
