import { InvalidArgumentError } from 'commander';

/** Reads a size such as `500MB` or `1.5 GiB`. A bare number is bytes. */
export function parseSize(text: string): number {
  const [, number, prefix = '', binary] =
    /^\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?\s*$/i.exec(text) ?? [];
  const bytes = Math.round(
    Number(number) *
      (binary ? 1024 : 1000) ** (prefix ? 'kmgt'.indexOf(prefix.toLowerCase()) + 1 : 0),
  );
  if (!(bytes >= 1)) throw new InvalidArgumentError('Give a size such as 500MB or 1.5GiB.');
  return bytes;
}

export function parseCount(text: string): number {
  if (!/^[1-9]\d{0,8}$/.test(text))
    throw new InvalidArgumentError('Give a whole number of at least 1.');
  return Number(text);
}
