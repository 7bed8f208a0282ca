// What a server says of why it refuses a request.

import { printable, redact, withoutSecrets } from '../base/text.js';
import { fieldsOf } from '../format/files.js';
import { type Reply, readStart } from '../transport/reply.js';

const MAX_BODY_BYTES = 16 * 2 ** 10;
const MAX_REASON_LENGTH = 500;

async function messagesInBody(reply: Reply): Promise<unknown[]> {
  if (!/json/i.test(reply.header('content-type') ?? '')) return [];
  try {
    const { error, errors } = JSON.parse(String(await readStart(reply, MAX_BODY_BYTES)));
    return [error, errors].flat().map((one) => fieldsOf(one).message ?? one);
  } catch {
    return []; // The status still stands.
  }
}

/**
 * The Hub's `X-Error-Message`, and the errors in a body of JSON. `secrets` are the values of the
 * request's headers and query, which a server may repeat.
 */
export async function reasonFor(reply: Reply, secrets: readonly string[]): Promise<string> {
  const messages = [reply.header('x-error-message'), ...(await messagesInBody(reply))];
  const said = [...new Set(messages.filter((one) => one && typeof one === 'string'))].join(' ');
  const words = secrets.flatMap((secret) => secret.replace(/^(Bearer|Basic) /i, '').split(/[\s;]/));
  const reason = withoutSecrets(
    said,
    words.filter((word) => word.length > 4),
  );
  return printable(redact(reason).slice(0, MAX_REASON_LENGTH)).replace(/(?<!\.)\.$/, '');
}
