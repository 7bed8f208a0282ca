import { anything, isRecord } from '../base/options.js';
import { checkStoreOptions, configureStore, refuse, type StoreOptions } from './settings.js';

/** The settings for `gs://` paths. */
export interface GcsOptions extends StoreOptions {
  /** The parsed JSON of a key file. By default, that of `GOOGLE_APPLICATION_CREDENTIALS` or of gcloud. */
  readonly credentials?: object;
}

/**
 * Sets how all threads of the process reach `gs://` paths, in place of any earlier call. Without it,
 * Google's Application Default Credentials and `STORAGE_EMULATOR_HOST` apply.
 *
 * @throws `INVALID_ARGUMENT` for a bad option. The message shows no secret.
 * @example
 * configureGcs({ credentials: JSON.parse(process.env.KEY_JSON ?? '{}'), maxConnections: 128 });
 */
export function configureGcs(options: GcsOptions = {}): void {
  checkStoreOptions('configureGcs()', options, { credentials: anything });
  if (options.credentials !== undefined && !isRecord(options.credentials))
    refuse('The option credentials of configureGcs()', 'the parsed JSON of a key file');
  configureStore('gs', options);
}
