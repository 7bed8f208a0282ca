import { aBoolean, aName, anything } from '../base/options.js';
import {
  checkStoreOptions,
  configureStore,
  isText,
  refuse,
  type StoreOptions,
} from './settings.js';

export interface S3Options extends StoreOptions {
  /** The region, the profile and the credentials by default come from AWS's environment and files. */
  readonly region?: string;
  readonly profile?: string;
  readonly credentials?: {
    readonly accessKeyId: string;
    readonly secretAccessKey: string;
    readonly sessionToken?: string;
  };
  /** Whether the bucket goes in the path, not the host name. By default, if an endpoint is set. */
  readonly forcePathStyle?: boolean;
}

/**
 * Sets how all threads of the process reach `s3://` paths, in place of any earlier call. Without
 * it, the AWS SDK's environment variables and files apply.
 */
export function configureS3(options: S3Options = {}): void {
  checkStoreOptions('configureS3()', options, {
    region: aName,
    profile: aName,
    credentials: anything,
    forcePathStyle: aBoolean,
  });
  const { credentials } = options;
  const { accessKeyId, secretAccessKey, sessionToken } = credentials ?? {};
  if (
    credentials !== undefined &&
    !(isText(accessKeyId) && isText(secretAccessKey) && isText(sessionToken ?? 'none'))
  ) {
    refuse(
      'The option credentials of configureS3()',
      '{ accessKeyId, secretAccessKey, sessionToken? } with strings',
    );
  }
  configureStore('s3', {
    ...options,
    credentials: credentials && { accessKeyId, secretAccessKey, sessionToken },
  });
}
