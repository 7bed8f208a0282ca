// Where an S3 bucket is, and the keys to it. The options and the environment tell in the plain cases.
// The AWS SDK is asked about profiles, roles and its own files, and sends nothing to the store.

import { readFileSync } from 'node:fs';
import { isIP } from 'node:net';
import type * as Sdk from '@aws-sdk/client-s3';
import { expandHome } from '../storage/local-path.js';
import type { HttpRequest } from '../transport/exchange.js';
import { TransientError } from '../transport/failures.js';
import { hostOf, proxiesFromEnvironment } from '../transport/proxies.js';
import { Transport } from '../transport/transport.js';
import { SettingsError } from './errors.js';
import { encodeQuery, type Query } from './replies.js';
import type { S3Options } from './s3-settings.js';
import { isEndpoint } from './settings.js';

export type Keys = NonNullable<S3Options['credentials']>;

export interface Access {
  /** The URL of the bucket, to which a key is appended. */
  readonly url: URL;
  /** The region and the service that a signature names. */
  readonly region: string;
  readonly service: string;
  /** Whether requests are signed with the keys of a session, as in a directory bucket. */
  readonly usesSessions: boolean;
  /** Off where the user has said that the store knows no such checksums. */
  readonly usesChecksums: boolean;
  /** `renew` is set after the store has found the keys expired. */
  keys(renew: boolean): Keys | Promise<Keys>;
}

const { env } = process;
const isOn = (name: string): boolean => env[name] === 'true';

const noRegion = (): Error =>
  new SettingsError(
    'INVALID_ARGUMENT',
    'no region is set; set AWS_REGION, or give region to configureS3()',
  );

const KEYS_ADVICE =
  'set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give credentials to configureS3()';

/** The regions whose hosts are under amazonaws.com, or in China amazonaws.com.cn. */
const PUBLIC_REGION = /^(us|us-gov|eu|ap|sa|ca|me|af|il|mx|cn)-[a-z]+-\d+$/;

/** The settings in the shared files that count even where the environment has all else. */
const SDK_SETTINGS =
  /^\s*(request_checksum_calculation|s3_disable_express_session_auth|ignore_configured_endpoint_urls)\b/m;

function keysInEnvironment(): Keys | undefined {
  const { AWS_ACCESS_KEY_ID: accessKeyId, AWS_SECRET_ACCESS_KEY: secretAccessKey } = env;
  if (!accessKeyId || !secretAccessKey) return undefined;
  return { accessKeyId, secretAccessKey, sessionToken: env.AWS_SESSION_TOKEN || undefined };
}

function endpointInEnvironment(): string | undefined {
  if (isOn('AWS_IGNORE_CONFIGURED_ENDPOINT_URLS')) return undefined;
  return env.AWS_ENDPOINT_URL_S3 || env.AWS_ENDPOINT_URL || undefined;
}

/** Whether one of AWS's shared files has a line that matches. */
function sharedFilesHave(line: RegExp): boolean {
  const { AWS_CONFIG_FILE, AWS_SHARED_CREDENTIALS_FILE } = env;
  const paths = [
    AWS_CONFIG_FILE || '~/.aws/config',
    AWS_SHARED_CREDENTIALS_FILE || '~/.aws/credentials',
  ];
  return paths.some((path) => {
    try {
      return line.test(readFileSync(expandHome(path), 'utf8'));
    } catch {
      return false;
    }
  });
}

export async function findAccess(bucket: string, options: S3Options): Promise<Access> {
  const endpoint = options.endpoint ?? endpointInEnvironment();
  if (endpoint !== undefined && !isEndpoint(endpoint)) {
    throw new SettingsError(
      'INVALID_ARGUMENT',
      'AWS_ENDPOINT_URL_S3 or AWS_ENDPOINT_URL must be an http(s) URL with no credentials or query',
    );
  }
  const forcePathStyle = options.forcePathStyle ?? endpoint !== undefined;
  const region = options.region || env.AWS_REGION || undefined;
  const keys = options.credentials ?? (options.profile ? undefined : keysInEnvironment());
  const isHostKnown = (name: string): boolean =>
    endpoint !== undefined ||
    (PUBLIC_REGION.test(name) &&
      !/--(op|xa)-s3$/.test(bucket) &&
      !sharedFilesHave(/^\s*(endpoint_url|use_\w+_endpoint)\b/m));
  const isPlain =
    keys &&
    region &&
    isHostKnown(region) &&
    !(options.profile || env.AWS_PROFILE) &&
    !sharedFilesHave(SDK_SETTINGS);
  const sdk = isPlain ? undefined : await import('@aws-sdk/client-s3').catch(() => undefined);
  if (sdk) return askSdk(sdk, bucket, { ...options, forcePathStyle });

  const needsSdk = (purpose: string, otherwise: string): Error =>
    new SettingsError(
      'UNSUPPORTED',
      `${purpose} takes the AWS SDK; run \`npm install @aws-sdk/client-s3\`, or ${otherwise}`,
    );
  if (!keys) throw needsSdk('finding a profile or a role', KEYS_ADVICE);
  if (!region) throw noRegion();
  if (!isHostKnown(region)) throw needsSdk('finding this endpoint', 'give one to configureS3()');
  let current = keys;
  const zone = /--((?:[a-z0-9]+-)*[a-z0-9]+)--x-s3$/.exec(bucket)?.[1];
  return {
    url: urlOf(bucket, new URL(endpoint ?? endpointOf(region, zone)), forcePathStyle),
    region,
    service: zone ? 's3express' : 's3',
    usesSessions: zone !== undefined && !isOn('AWS_S3_DISABLE_EXPRESS_SESSION_AUTH'),
    usesChecksums: env.AWS_REQUEST_CHECKSUM_CALCULATION?.toUpperCase() !== 'WHEN_REQUIRED',
    keys(renew) {
      if (renew) current = options.credentials ?? keysInEnvironment() ?? current;
      return current;
    },
  };
}

/** Amazon's own endpoint. `zone` is that of a directory bucket. */
function endpointOf(region: string, zone: string | undefined): string {
  const fips = isOn('AWS_USE_FIPS_ENDPOINT') ? '-fips' : '';
  const stack = isOn('AWS_USE_DUALSTACK_ENDPOINT') ? '.dualstack' : '';
  const service = zone ? `s3express${fips}-${zone}` : `s3${fips}`;
  return `https://${service}${stack}.${region}.amazonaws.com${region.startsWith('cn-') ? '.cn' : ''}`;
}

function urlOf(bucket: string, url: URL, forcePathStyle: boolean): URL {
  // A certificate's wildcard covers one label, so only plain HTTP can have dots in the bucket.
  const labels = url.protocol === 'http:' ? bucket.split('.') : [bucket];
  const isHostName = labels.every((label) => /^[a-z0-9][a-z0-9-]{1,61}[a-z0-9]$/.test(label));
  if (forcePathStyle || !isHostName || isIP(hostOf(url)))
    url.pathname = `${url.pathname.replace(/\/$/, '')}/${bucket}`;
  else url.hostname = `${bucket}.${url.hostname}`;
  return url;
}

/** The part of the SDK's resolved endpoint that we use. */
interface SdkEndpoint {
  readonly url: URL;
  readonly properties?: {
    readonly authSchemes?: { name: string; signingName?: string; signingRegion?: string }[];
  };
}

/** The part of the SDK's requests that we use. */
interface SdkRequest extends Pick<HttpRequest, 'method' | 'path' | 'headers'> {
  readonly protocol: string;
  readonly hostname: string;
  readonly port?: number;
  readonly query?: Query;
  readonly body?: string | Uint8Array;
}

/** Settings that send the SDK's requests to STS and SSO over our transport, since it knows no proxies. */
function throughProxies(): object {
  const proxies = proxiesFromEnvironment();
  if (proxies.httpProxy + proxies.httpsProxy === '') return {};
  const transport = new Transport({ proxies });
  const handle = async (request: SdkRequest): Promise<object> => {
    const { method, protocol, hostname, port, path, query, headers, body = '' } = request;
    const reply = await transport.send({
      method,
      origin: `${protocol}//${hostname}${port ? `:${port}` : ''}`,
      path: path + encodeQuery(query),
      headers: Object.fromEntries(
        Object.entries(headers ?? {}).map(([name, value]) => [name.toLowerCase(), value]),
      ),
      body: [Buffer.from(body)],
    });
    const wanted = ['content-type', 'date', 'x-amzn-errortype'].filter(reply.header);
    const known = Object.fromEntries(wanted.map((name) => [name, reply.header(name)]));
    return { response: { statusCode: reply.status, headers: known, body: reply.body } };
  };
  return { requestHandler: { handle }, clientConfig: { requestHandler: { handle } } };
}

async function askSdk(sdk: typeof Sdk, Bucket: string, options: S3Options): Promise<Access> {
  const { endpoint, region, profile, credentials, forcePathStyle } = options;
  const client = new sdk.S3Client({
    ...{ endpoint, region, profile, credentials, forcePathStyle },
    ...throughProxies(),
    ...{ ignoreCache: true }, // Or a token that is renewed in the shared file would never be read.
  });
  const { config } = client;
  const findKeys = (forceRefresh: boolean, failure: (message: string) => Error): Promise<Keys> =>
    config.credentials({ forceRefresh }).catch((error: Error) => {
      // Its message can quote the output of the program that hands out the credentials.
      if (!/^(Credentials|Token)ProviderError$/.test(error.name)) throw error;
      throw failure(`the AWS SDK found no usable credentials; set AWS_PROFILE, or ${KEYS_ADVICE}`);
    });
  await findKeys(false, (message) => new SettingsError('IO', message));
  const signingRegion = await config.region().catch(() => Promise.reject(noRegion()));

  // The SDK's rules for endpoints run within a command, which is stopped before it is signed.
  const command = new sdk.HeadBucketCommand({ Bucket });
  const { url, properties } = await new Promise<SdkEndpoint>((resolve, reject) => {
    command.middlewareStack.add(
      (_next, context) => async () => {
        resolve(context.endpointV2 as SdkEndpoint);
        return new Promise(() => {});
      },
      { step: 'build', priority: 'high' },
    );
    client.send(command).catch(reject);
  });
  const scheme = properties?.authSchemes?.find(({ name }) => name !== 'sigv4a');
  return {
    url,
    region: scheme?.signingRegion ?? signingRegion,
    service: scheme?.signingName ?? 's3',
    usesSessions: scheme?.name === 'sigv4-s3express',
    usesChecksums: (await config.requestChecksumCalculation()) !== 'WHEN_REQUIRED',
    // A source that has worked may fail for a moment, as a file does while it is rewritten.
    keys: (renew) => findKeys(renew, (message) => new TransientError(message)),
  };
}
