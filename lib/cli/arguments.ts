import { Command, InvalidArgumentError, Option } from 'commander';

/** Shown both in the list of commands and in the benchmark's own help. */
export const benchSummary =
  "time saves and restores, beside the machine's limits and other ways to save";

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

/** For an option that may be given several times. */
export function collect(text: string, earlier: string[] = []): string[] {
  earlier.push(text);
  return earlier;
}

/** A subcommand with what all of them have: `--json`, and examples in its help. */
export function subcommand(name: string, description: string, examples: string[]): Command {
  const lines = examples.map((example) => `\n  tensorkeep ${name} ${example}`).join('');
  return new Command(name)
    .description(description)
    .option('--json', 'print the result as JSON')
    .addHelpText('after', `\nExample${examples.length > 1 ? 's' : ''}:${lines}`);
}

export function selectOption(): Option {
  return new Option(
    '--select <path>',
    "only this subtree, such as params or '**.bias'; '!path' leaves one out (repeatable)",
  ).argParser(collect);
}

/** The command's action has to pass it on to `configure`. */
export function budgetOption(): Option {
  return new Option('--budget <bytes>', "the engine's memory budget, such as 500MB").argParser(
    (text) => {
      const bytes = parseSize(text);
      if (bytes < 16 * 2 ** 20) throw new InvalidArgumentError('Give at least 16MiB.');
      return bytes;
    },
  );
}
