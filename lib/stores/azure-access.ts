// Where an Azure storage account is, and the credentials for it. A key, a signature and an
// application's secret need no package. @azure/identity is asked about the rest.

import type { AzureOptions } from './azure-settings.js';
import { invalid } from './errors.js';
import { importPeer, peerFailure, requestToken, TokenCache, type TokenSource } from './oauth.js';
import { encode } from './replies.js';
import { isEndpoint } from './settings.js';

/** An Access has one of `accountKey`, `sasToken` and `tokens`. */
export interface Access {
  /** The URL of the account, to which a container is appended. */
  readonly url: URL;
  readonly account: string;
  readonly accountKey?: string;
  /** An encoded query, without its question mark. */
  readonly sasToken?: string;
  readonly tokens?: TokenCache;
}

type Settings = Pick<AzureOptions, 'endpoint' | 'account' | 'accountKey' | 'sasToken'>;

const { env } = process;
const SCOPE = 'https://storage.azure.com/.default';
const ADVICE =
  'set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, or give one to configureAzure()';

/** What `UseDevelopmentStorage=true` stands for. Microsoft publishes the key of its emulators. */
const DEVELOPMENT: Settings = {
  endpoint: 'http://127.0.0.1:10000/devstoreaccount1',
  account: 'devstoreaccount1',
  accountKey:
    'Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==',
};

export function findAccess(options: AzureOptions): Access {
  const { endpoint, account = '', accountKey, sasToken } = settingsOf(options);
  if (account === '' && (accountKey || !endpoint)) {
    throw invalid(
      'no storage account is set; set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING, or give account to configureAzure()',
    );
  }
  if (!/^([a-z0-9]{3,24})?$/.test(account))
    throw invalid("the storage account's name must be 3 to 24 lower-case letters and digits");
  if (endpoint && !isEndpoint(endpoint))
    throw invalid("the account's endpoint must be an http(s) URL with no credentials or query");
  const url = new URL(endpoint ?? `https://${account}.blob.core.windows.net`);
  if (accountKey) {
    if (!/^[A-Za-z0-9+/]+={0,2}$/.test(accountKey)) throw invalid('the account key is not base64');
    return { url, account, accountKey };
  }
  if (sasToken) {
    const query = new URLSearchParams(sasToken.replaceAll('+', '%2B'));
    if (!query.has('sig') || /^\w+:\/\//.test(sasToken))
      throw invalid('the SAS token must be the query of a URL, with sig= in it');
    return { url, account, sasToken: query.toString() };
  }
  return { url, account, tokens: new TokenCache(tokensForSecret() ?? tokensFromLibrary()) };
}

/** The options override a connection string or the variables, which count only for their own account. */
function settingsOf(options: AzureOptions): Settings {
  const { connectionString, account, accountKey, sasToken } = options;
  const read = (name: string): string | undefined =>
    env[`AZURE_STORAGE_${name}`]?.trim() || undefined;
  const named = {
    endpoint: read('SERVICE_ENDPOINT'),
    account: read('ACCOUNT') ?? read('ACCOUNT_NAME'),
    accountKey: read('KEY') ?? read('ACCOUNT_KEY'),
    sasToken: read('SAS_TOKEN'),
  };
  const text = connectionString ?? read('CONNECTION_STRING');
  const found = text ? parseConnectionString(text) : named;
  const base = account && found.account && found.account !== account ? {} : found;
  return {
    endpoint: options.endpoint ?? base.endpoint,
    account: account ?? base.account,
    accountKey: accountKey ?? (sasToken ? undefined : base.accountKey),
    sasToken: sasToken ?? base.sasToken,
  };
}

function parseConnectionString(text: string): Settings {
  const part = (name: string): string | undefined =>
    new RegExp(`(?:^|;)\\s*${name}=([^;]*)`, 'i').exec(text)?.[1].trim() || undefined;
  if (part('UseDevelopmentStorage') === 'true') return DEVELOPMENT;
  const account = part('AccountName');
  const host = `${account}.blob.${part('EndpointSuffix') ?? 'core.windows.net'}`;
  const endpoint =
    part('BlobEndpoint') ?? (account && `${part('DefaultEndpointsProtocol') ?? 'https'}://${host}`);
  if (!endpoint) throw invalid('the connection string has neither AccountName nor BlobEndpoint');
  const [accountKey, sasToken] = [part('AccountKey'), part('SharedAccessSignature')];
  return { endpoint, account, accountKey, sasToken };
}

/** Gives undefined unless the environment has the secret of a service principal. */
function tokensForSecret(): TokenSource | undefined {
  const { AZURE_TENANT_ID: tenant, AZURE_CLIENT_ID: id, AZURE_CLIENT_SECRET: secret } = env;
  if (!tenant || !id || !secret) return undefined;
  const host = (env.AZURE_AUTHORITY_HOST || 'login.microsoftonline.com').replace(/\/$/, '');
  const url = `${host.includes('://') ? '' : 'https://'}${host}/${encode(tenant)}/oauth2/v2.0/token`;
  return (attempt) =>
    requestToken(attempt, 'AZURE_CLIENT_ID and AZURE_CLIENT_SECRET', url, {
      grant_type: 'client_credentials',
      client_id: id,
      client_secret: secret,
      scope: SCOPE,
    });
}

/** The part of @azure/identity that we use. */
interface Library {
  readonly DefaultAzureCredential: new () => {
    getToken(scope: string): Promise<{ token: string; expiresOnTimestamp: number }>;
  };
}

function tokensFromLibrary(): TokenSource {
  const name = '@azure/identity';
  let credential: InstanceType<Library['DefaultAzureCredential']> | undefined;
  let hadToken = false;
  return async (attempt) => {
    const { DefaultAzureCredential } = await importPeer<Library>(name, ADVICE);
    credential ??= new DefaultAzureCredential();
    const found = await attempt.limit(credential.getToken(SCOPE).catch(() => undefined));
    if (!found) throw peerFailure(name, `run \`az login\`, or ${ADVICE}`, hadToken);
    hadToken = true;
    return { value: found.token, lifeMs: found.expiresOnTimestamp - Date.now() };
  };
}
