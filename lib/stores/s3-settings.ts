import { aBoolean, aName, anything } from '../base/options.js';
import {
  checkStoreOptions,
  configureStore,
  isText,
  refuse,
  type StoreOptions,
} from './settings.js';

/** The settings for `s3://` paths. */
export interface S3Options extends StoreOptions {
  /** The bucket's region. By default, `AWS_REGION` or that of the profile. */
  readonly region?: string;
  /** A profile in AWS's shared files, which needs `@aws-sdk/client-s3`. By default, `AWS_PROFILE`. */
  readonly profile?: string;
  /** The keys to sign with. By default they come from where the AWS SDK looks. */
  readonly credentials?: {
    readonly accessKeyId: string;
    readonly secretAccessKey: string;
    readonly sessionToken?: string;
  };
  /** Whether the bucket goes in the path, not the host name. By default it does if an endpoint is set, as MinIO expects. */
  readonly forcePathStyle?: boolean;
}

/**
 * Sets how all threads of the process reach `s3://` paths, in place of any earlier call. Without
 * it, the AWS SDK's environment variables and files apply. Each call reads those again.
 *
 * @throws `INVALID_ARGUMENT` for a bad option. The message shows no secret.
 * @example
 * configureS3({ endpoint: 'http://127.0.0.1:9000', region: 'us-east-1' });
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
