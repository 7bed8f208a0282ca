// Where Google Cloud Storage is, and the tokens for it. A service account's key and gcloud's login
// need no package. google-auth-library is asked about the rest, and sends nothing to the store.

import { sign } from 'node:crypto';
import { existsSync, readFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { expandHome } from '../storage/local-path.js';
import { invalid } from './errors.js';
import type { GcsOptions } from './gcs-settings.js';
import { importPeer, peerFailure, requestToken, TokenCache, type TokenSource } from './oauth.js';
import { parseJson } from './replies.js';
import { isEndpoint, isText } from './settings.js';

export interface Access {
  readonly url: URL;
  /** Absent for an emulator. */
  readonly tokens?: TokenCache;
  /** The project that pays for the requests. */
  readonly quotaProject?: string;
}

/** A KeyFile is Google's JSON for credentials of any type. */
type KeyFile = Readonly<Record<string, string | undefined>>;

const { env } = process;
const SCOPE = 'https://www.googleapis.com/auth/devstorage.read_write';
const TOKEN_URL = 'https://oauth2.googleapis.com/token';
const ADVICE =
  'set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`, or give credentials to configureGcs()';

export function findAccess(options: GcsOptions): Access {
  const emulator = options.endpoint ? undefined : emulatorInEnvironment();
  if (emulator && !options.credentials) return { url: new URL(emulator) };
  const [key, origin] = options.credentials
    ? [options.credentials as KeyFile, 'the credentials of configureGcs()']
    : defaultKeyFile();
  return {
    url: new URL(options.endpoint ?? emulator ?? 'https://storage.googleapis.com'),
    tokens: new TokenCache((key && tokensForKey(key, origin)) ?? tokensFromLibrary(key)),
    quotaProject: env.GOOGLE_CLOUD_QUOTA_PROJECT || key?.quota_project_id,
  };
}

/** Google's libraries differ in whether the variable has a scheme and the API's path. */
function emulatorInEnvironment(): string | undefined {
  const url = env.STORAGE_EMULATOR_HOST?.replace(/^(?!$|\w+:\/\/)/, 'http://');
  if (url && !isEndpoint(url))
    throw invalid('STORAGE_EMULATOR_HOST must be an http(s) URL with no credentials or query');
  return url?.replace(/\/storage\/v1\/?$/, '') || undefined;
}

/** The file of the Application Default Credentials, and its name for messages. */
function defaultKeyFile(): [KeyFile | undefined, origin: string] {
  const named = env.GOOGLE_APPLICATION_CREDENTIALS;
  const home = process.platform === 'win32' ? (env.APPDATA ?? '') : join(homedir(), '.config');
  const gcloud = env.CLOUDSDK_CONFIG || join(home, 'gcloud');
  const path = named ? expandHome(named) : join(gcloud, 'application_default_credentials.json');
  if (!named && !existsSync(path)) return [undefined, ''];
  // The variable's value is not shown, since it is often set to the key itself by mistake.
  const origin = named ? 'the file that GOOGLE_APPLICATION_CREDENTIALS names' : path;
  let text: string;
  try {
    text = readFileSync(path, 'utf8');
  } catch (error) {
    throw invalid(`${origin} cannot be read (${(error as NodeJS.ErrnoException).code})`);
  }
  const key = parseJson<KeyFile>(text.trim());
  if (!key) throw invalid(`${origin} is not a key in JSON`);
  return [key, origin];
}

/** Gives undefined for a type of credentials that needs the library. */
function tokensForKey(key: KeyFile, origin: string): TokenSource | undefined {
  const field = (name: string): string => {
    const value = key[name];
    if (!isText(value)) throw invalid(`${name} is missing from ${origin}`);
    return value;
  };
  const url = key.token_uri ?? TOKEN_URL;
  if (key.type === 'authorized_user') {
    const names = ['client_id', 'client_secret', 'refresh_token'];
    const grant = Object.fromEntries(names.map((name) => [name, field(name)]));
    return (attempt) =>
      requestToken(attempt, origin, url, { grant_type: 'refresh_token', ...grant });
  }
  if (key.type !== undefined && key.type !== 'service_account') return undefined;
  const [iss, privateKey] = [field('client_email'), field('private_key')];
  const encode = (json: object): string => Buffer.from(JSON.stringify(json)).toString('base64url');
  const signature = (text: string): string => {
    try {
      return sign('sha256', Buffer.from(text), privateKey).toString('base64url');
    } catch {
      throw invalid(`private_key in ${origin} is not a private key in PEM`);
    }
  };
  // RFC 7523: the grant is a JSON Web Token that the account has signed.
  return (attempt) => {
    const iat = Math.floor(Date.now() / 1000);
    const header = encode({ alg: 'RS256', typ: 'JWT', kid: key.private_key_id });
    const signed = `${header}.${encode({ iss, scope: SCOPE, aud: url, iat, exp: iat + 3600 })}`;
    return requestToken(attempt, origin, url, {
      grant_type: 'urn:ietf:params:oauth:grant-type:jwt-bearer',
      assertion: `${signed}.${signature(signed)}`,
    });
  };
}

/** The part of google-auth-library that we use. */
interface Library {
  readonly GoogleAuth: new (options: object) => { getAccessToken(): Promise<string | null> };
}

function tokensFromLibrary(credentials: KeyFile | undefined): TokenSource {
  const name = 'google-auth-library';
  // Impersonation needs the wide scope. With no project named, the library would search for one.
  const scopes = 'https://www.googleapis.com/auth/cloud-platform';
  const options = { credentials, scopes, projectId: 'unused' };
  let auth: InstanceType<Library['GoogleAuth']> | undefined;
  let hadToken = false;
  return async (attempt) => {
    const { GoogleAuth } = await importPeer<Library>(name, ADVICE);
    auth ??= new GoogleAuth(options);
    const value = await attempt.limit(auth.getAccessToken().catch(() => null));
    if (!value) throw peerFailure(name, ADVICE, hadToken);
    hadToken = true;
    // The library keeps the token, and renews it minutes before it expires.
    return { value, lifeMs: 60_000 };
  };
}
