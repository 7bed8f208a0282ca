/** Where a URL begins, also one that `path.join` has left with a single slash. */
const SCHEME = /([a-z][a-z\d]{1,9}):[/\\]+/i;

/**
 * A location as messages and reports show it: without the user, the password, the query and the
 * fragment of a URL. Of a malformed URL that may hold any of these, only the scheme is left.
 */
export function redactLocation(location: string | URL): string {
  const text = String(location);
  const match = SCHEME.exec(text);
  // A URL without its scheme passes for a local path.
  if (!match) {
    return text
      .replace(/(?<=^|\/)[^/:@]+:[^/@]+@(?=[^/]+\/)/, '')
      .replace(/(?<=^|\/)([^/?]*)\?[\w.%~-]+=[^/]*$/, '$1');
  }
  const [opening, scheme] = match;
  const start = text.slice(0, match.index + opening.length);
  const rest = text.slice(start.length);
  if (rest.includes('@') && !URL.canParse(`${scheme}://${rest}`)) return `${start}...`;
  // A key in a store may have a "#" in it.
  const [place] = rest.split(/^https?$/i.test(scheme) ? /[?#]/ : '?', 1);
  // In a URL of the Hub, what looks like a user may be a repository that lacks its owner.
  return start + place.replace(/^[^/]*@/, /^hf$/i.test(scheme) ? '...@' : '');
}

/** A text for the user, with each location in it redacted, and without bearer tokens. */
export function redact(text: string): string {
  if (!/[@?#]|Bearer/i.test(text)) return text;
  return text
    .replace(/(Authorization:?\s*Bearer)\s+[\w.~+/=-]+/gi, '$1 ...')
    .replace(/\S+/g, (word) => {
      if (!/[/\\]/.test(word)) return word;
      const shown = redactLocation(word);
      // The punctuation after a query belongs to the sentence.
      const [punctuation = ''] = /[:;,.'")]{1,3}$/.exec(word) ?? [];
      return shown.endsWith(punctuation) ? shown : shown + punctuation;
    });
}
