// Commits and locks rest on conditional writes, which stores spell differently, and some accept
// without honouring. So each bucket is tried out before anything depends on it.
import { randomBytes } from 'node:crypto';
import { CheckpointError } from '../../base/error.js';
import { type Call, type ConditionSupport, directoryOf } from './call.js';
import { isUnmet, type SdkError, statusOf } from './errors.js';
import { lookUp } from './reads.js';

export interface ConditionHeaders {
  readonly IfMatch?: string;
  readonly IfNoneMatch?: '*';
}

const spell = (etag: string, form: ConditionSupport): string =>
  form === 'unquoted' ? etag.replaceAll('"', '') : etag;

/**
 * The headers that make a write depend on the object's ETag: '' stands for no object, and undefined
 * for no condition. Gives undefined where the condition is known to be unmet.
 */
export async function conditionFor(
  call: Call,
  etag: string | undefined,
): Promise<ConditionHeaders | undefined> {
  if (etag === undefined) return {};
  const support = await supportOf(call);
  if (support === 'quoted' || support === 'unquoted')
    return etag === '' ? { IfNoneMatch: '*' } : { IfMatch: spell(etag, support) };
  if (!call.isSingleWriter) {
    throw new CheckpointError(
      'UNSUPPORTED',
      `cannot write to s3://${call.at.Bucket}: the store ${support} conditional writes (If-None-Match and If-Match), so two writers could destroy each other's checkpoints. If no other process writes there, say so with configureS3({ singleWriter: true }) or TENSORKEEP_S3_SINGLE_WRITER=1`,
    );
  }
  // With nobody to come in between, looking first is as good.
  const found = await call.retry((attempt) => lookUp(call, attempt));
  return (found?.texts[1] ?? '') === etag ? {} : undefined;
}

function supportOf(call: Call): Promise<ConditionSupport> {
  const { traits } = call;
  traits.conditions ??= tryOut(call).catch((error) => {
    traits.conditions = undefined;
    throw error;
  });
  return traits.conditions;
}

/** Five requests, in four round trips, on an object of its own. */
async function tryOut(call: Call): Promise<ConditionSupport> {
  const { sdk, client } = call;
  // Beside the write, since access may end there; and named as a lock, which a sweep would remove.
  const Key = `${directoryOf(call.at.Key)}.tensorkeep-${randomBytes(8).toString('hex')}.lock`;
  const at = { ...call.at, Key };
  let etag = '';
  const write = (condition: () => ConditionHeaders): Promise<'written' | 'unmet' | 'refused'> =>
    call.retry(async (attempt) => {
      if (attempt.repeated) etag = (await lookUp({ ...call, at }, attempt))?.texts[1] ?? etag;
      const command = new sdk.PutObjectCommand({ ...at, ...condition(), Body: 'probe' });
      try {
        etag = (await client.send(command, attempt.options)).ETag ?? '';
        return 'written';
      } catch (error) {
        if (isUnmet(error as SdkError)) return 'unmet';
        if (statusOf(error as SdkError) === 501) return 'refused';
        throw error;
      }
    });

  await write(() => ({}));
  try {
    for (const form of ['quoted', 'unquoted'] as const) {
      if ((await write(() => ({ IfMatch: spell(etag, form) }))) !== 'written') continue;
      const outcomes = await Promise.all([
        write(() => ({ IfMatch: spell(`"${'0'.repeat(32)}"`, form) })),
        write(() => ({ IfNoneMatch: '*' })),
      ]);
      if (outcomes.includes('written')) return 'ignores';
      return outcomes.includes('refused') ? 'refuses' : form;
    }
    return 'refuses';
  } finally {
    await call
      .retry(({ options }) => client.send(new sdk.DeleteObjectCommand(at), options))
      .catch(() => {}); // A sweep removes it.
  }
}
