import { anything } from '../base/options.js';
import {
  checkStoreOptions,
  configureStore,
  isText,
  refuse,
  type StoreOptions,
} from './settings.js';

/** The settings for `az://` paths. */
export interface AzureOptions extends StoreOptions {
  /** Names the account, its endpoint, and its key or signature. The other options override its parts. */
  readonly connectionString?: string;
  /** The name of the storage account. */
  readonly account?: string;
  /** One of the account's access keys, in Base64. */
  readonly accountKey?: string;
  /** A shared access signature, as the query of a URL. */
  readonly sasToken?: string;
}

/**
 * Sets how all threads of the process reach `az://` paths, in place of any earlier call. Without it,
 * the `AZURE_STORAGE_*` variables of the Azure CLI apply.
 *
 * @throws `INVALID_ARGUMENT` for a bad option. The message shows no secret.
 * @example
 * configureAzure({ account: 'ours', sasToken: process.env.CHECKPOINTS_SAS });
 */
export function configureAzure(options: AzureOptions = {}): void {
  const rules = {
    connectionString: anything,
    account: anything,
    accountKey: anything,
    sasToken: anything,
  };
  checkStoreOptions('configureAzure()', options, rules);
  for (const [name, value] of Object.entries(options)) {
    if (name in rules && value !== undefined && !isText(value))
      refuse(`The option ${name} of configureAzure()`, 'a string that is not empty');
  }
  configureStore('az', options);
}
