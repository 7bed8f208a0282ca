import { Option } from 'commander';
import { CheckpointError } from '../base/error.js';
import { isRemote } from '../storage/location.js';
import type { Source } from '../storage/source.js';

export interface HeaderFlags {
  readonly header?: [name: string, value: string][];
}

export function headerOption(): Option {
  return new Option(
    '--header <name: value>',
    "send this to the URL's own origin (repeatable)",
  ).argParser((text, earlier: HeaderFlags['header'] = []): HeaderFlags['header'] => {
    // A token that comes from a file may end in a carriage return.
    const [, name, value] = /^([\w!#$%&'*+.^`|~-]+):([\t\x20-\x7e]+)$/.exec(text.trim()) ?? [];
    if (name !== undefined) return [...earlier, [name, value]];
    // Commander's own error would repeat the text.
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      '--header takes a name, a colon and a value in ASCII, all in one pair of quotes, such as "Accept: */*"',
    );
  });
}

/** What a command reads: its argument, with the headers if there are any. */
export function withHeaders(location: string, { header: headers }: HeaderFlags): Source {
  if (headers === undefined) return location;
  const url = isRemote(location) && URL.canParse(location) ? new URL(location) : undefined;
  if (url?.username === '' && url.password === '') return new Request(url, { headers });
  throw new CheckpointError(
    'INVALID_ARGUMENT',
    '--header needs an http(s):// or hf:// URL with no password in it',
  );
}
