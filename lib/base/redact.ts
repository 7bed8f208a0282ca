/** Where a URL begins, also one that `path.join` has left with a single slash. */
const SCHEME = /([a-z][a-z\d]{1,9}):[/\\]+/i;

/**
 * A location as messages and reports show it: without the user, the password, the query and the
 * fragment of a URL. Of a malformed URL that may hold any of these, only the scheme is left.
 */
export function redactLocation(location: string | URL): string {
  const text = String(location);
  const match = SCHEME.exec(text);
  if (!match) return text.replace(/\?[\w.%~-]{1,100}=.*/s, '');
  const [opening, scheme] = match;
  const start = text.slice(0, match.index + opening.length);
  const rest = text.slice(start.length);
  // A key in a store may have a "#" in it, and a URL of the Hub has an "@" before its revision.
  const [place] = rest.split(/^s3$/i.test(scheme) ? '?' : /[?#]/, 1);
  if (rest.includes('@') && !URL.canParse(`${scheme}://${rest}`)) return `${start}...`;
  return start + place.replace(/^[^/]*@/, '');
}

/** A text for the user, with each location in it redacted, and without bearer tokens. */
export function redact(text: string): string {
  if (!/[@?#]|Bearer/.test(text)) return text;
  return text.replace(/\bBearer\s+[\w.~+/=-]+/g, 'Bearer ...').replace(/\S+/g, (word) => {
    if (!/[/\\]/.test(word)) return word;
    const shown = redactLocation(word);
    // The punctuation after a query belongs to the sentence.
    const [punctuation = ''] = /[:;,.'")]{1,3}$/.exec(word) ?? [];
    return shown.endsWith(punctuation) ? shown : shown + punctuation;
  });
}
