// What the answers of all stores have in common: ages, JSON and XML.

import { parseXml, XmlElement } from '@rgrove/parse-xml';
import type { HttpRequest } from '../transport/exchange.js';
import { type Reply, readStart } from '../transport/reply.js';
import type { ObjectInfo } from './store.js';

/** Percent-encodes all but the unreserved characters of RFC 3986. */
export const encode = (text: string): string =>
  encodeURIComponent(text).replace(
    /[!'()*]/g,
    (letter) => `%${letter.charCodeAt(0).toString(16).toUpperCase()}`,
  );

export const encodeKey = (key: string): string => key.split('/').map(encode).join('/');

export type Query = Readonly<Record<string, string | undefined>>;

/** A query with its question mark, or ''. A parameter that is undefined is left out. */
export function encodeQuery(query: Query = {}): string {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    value === undefined ? [] : `${name}=${encode(value)}`,
  );
  return pairs.length === 0 ? '' : `?${pairs.join('&')}`;
}

/** The least age of what was modified then, by the store's clock, so that no two machines need agree. */
export function ageOf(reply: Reply, modified: string | undefined): number {
  // Less a second, since either time may have been rounded down.
  const age = Date.parse(reply.header('date') ?? '') - Date.parse(modified ?? '') - 1000;
  return Math.max(age, 0) || 0;
}

/** An object as the headers of a reply describe it. `writerHeader` is the store's name for that metadata. */
export function objectIn(
  reply: Reply,
  key: string,
  size: number,
  writerHeader: string,
): ObjectInfo {
  const ageMs = ageOf(reply, reply.header('last-modified'));
  return { key, size, ageMs, etag: reply.header('etag') ?? '', writer: reply.header(writerHeader) };
}

/** The headers for `WriteOptions.ifEtag`. */
export const conditionOf = (etag: string | undefined): HttpRequest['headers'] =>
  etag === '' ? { 'if-none-match': '*' } : { 'if-match': etag };

const MAX_DOCUMENT_BYTES = 64 * 2 ** 20;

export const textOf = async (reply: Reply): Promise<string> =>
  (await readStart(reply, MAX_DOCUMENT_BYTES)).toString();

/** The object in a JSON document, or undefined if the text has none. */
export function parseJson<T extends object>(text: string): T | undefined {
  try {
    const value = JSON.parse(text);
    return typeof value === 'object' && value !== null ? value : undefined;
  } catch {
    return undefined;
  }
}

/** An Xml is an element of a store's answer. */
export class Xml {
  readonly #element: XmlElement;

  /** The root of a document, or undefined if the text is none. */
  static parse(text: string): Xml | undefined {
    // Another program's key may have control characters, which a store lists though XML forbids them.
    const legal = text.replace(
      /&#(x0*(1?[0-8bcef]|1[9ad])|0*([0-8]|1[124-9]|2\d|3[01]));/gi,
      '\ufffd',
    );
    try {
      const { root } = parseXml(legal.trim());
      return root ? new Xml(root) : undefined;
    } catch {
      return undefined;
    }
  }

  private constructor(element: XmlElement) {
    this.#element = element;
  }

  get name(): string {
    return this.#element.name;
  }

  all(name: string): Xml[] {
    return this.#element.children.flatMap((child) =>
      child instanceof XmlElement && child.name === name ? new Xml(child) : [],
    );
  }

  /** The text of the first child with that name. */
  text(name: string): string | undefined {
    return this.all(name).map((child) => child.#element.text)[0];
  }
}

export const escapeXml = (text: string): string =>
  text.replace(/[<>&]/g, (letter) => `&#${letter.charCodeAt(0)};`);
