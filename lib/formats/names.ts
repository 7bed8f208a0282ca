let collator: Intl.Collator | undefined;

/** `step-9` comes before `step-10`. Making a collator takes milliseconds, so an import does not. */
export function inNaturalOrder(a: string, b: string): number {
  collator ??= new Intl.Collator('en', { numeric: true });
  return collator.compare(a, b);
}

/** For a message: the last 20, and how many others there are. */
export function listNames(names: readonly string[]): string {
  const sorted = names.toSorted(inNaturalOrder);
  return sorted.length > 20
    ? `${sorted.length - 20} earlier ones, and ${sorted.slice(-20).join(', ')}`
    : sorted.join(', ');
}
