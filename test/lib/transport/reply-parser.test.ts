import { expect, test } from 'vitest';
import { ReplyParser } from '../../../dist/lib/transport/reply-parser.js';

function parse(text, { step = text.length, expectsBody = true } = {}) {
  const seen = { body: '' };
  const listener = {
    onHead: ({ status, headers }) => Object.assign(seen, { status, x: headers.get('x') }),
    onBody: (piece) => (seen.body += piece.toString('latin1')),
  };
  const parser = new ReplyParser(listener, expectsBody);
  for (let at = 0; at < text.length; at += step)
    parser.feed(Buffer.from(text.slice(at, at + step), 'latin1'));
  return { ...seen, isDone: parser.isDone, keeps: parser.keepsConnection };
}

const OK = 'HTTP/1.1 200 OK\r\n';
const CHUNKED = `${OK}Transfer-Encoding: chunked\r\n\r\n`;

test.each([
  ['a length', `${OK}Content-Length: 4\r\n\r\na\r\nb`, { body: 'a\r\nb', keeps: true }],
  [
    'chunks',
    `${CHUNKED}2;a=b\r\nab\r\n0A\r\n0123456789\r\n0\r\nT: 1\r\n\r\n`,
    { body: 'ab0123456789' },
  ],
  ['no end', `${OK}\r\nabc`, { body: 'abc', isDone: false }],
  ['an unfinished chunk', `${CHUNKED}2\r\nab\r\n`, { body: 'ab', isDone: false }],
  [
    'interim answers',
    'HTTP/1.1 103\r\nX: 1\r\n\r\nHTTP/1.1 204\r\n\r\n',
    { status: 204, x: undefined },
  ],
  ['bare line feeds', 'HTTP/1.1 404 No\ncontent-length:1\n\na', { status: 404, body: 'a' }],
  ['repeated headers', `${OK}X: 1\r\nx: 2\r\n\t3\r\nContent-Length: 0\r\n\r\n`, { x: '1, 2 3' }],
  ['UTF-8', `${OK}X: \xc3\xa0\r\nContent-Length: 0\r\n\r\n`, { x: 'à' }],
  ['a wish to close', `${OK}Connection: Close\r\nContent-Length: 0\r\n\r\n`, { keeps: false }],
  ['version 1.0', 'HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n', { keeps: false }],
  ['bytes after its end', `${OK}Content-Length: 1\r\n\r\nab`, { body: 'a', keeps: false }],
])('a reply with %s is read alike however it is cut', (_, text, expected) => {
  for (let step = 1; step <= text.length; step++)
    expect(parse(text, { step })).toMatchObject({ isDone: true, ...expected });
});

test('the reply to a HEAD has no body, whatever its length', () => {
  const seen = parse(`${OK}Content-Length: 9\r\n\r\n`, { expectsBody: false });
  expect(seen).toMatchObject({ isDone: true, keeps: true });
});

test.each([
  ['\x15\x03\x01', /not HTTP; check the scheme/],
  ['HTTP/2 200\r\n', /not HTTP\/1/],
  [`${OK}nameless\r\n`, /no name/],
  [`${OK}Content-Length: 1\r\nContent-Length: 2\r\n\r\n`, /no one length/],
  [`${OK}Content-Length: -1\r\n\r\n`, /no one length/],
  [`${OK}Transfer-Encoding: gzip\r\n\r\n`, /transfer coding/],
  [`${OK}Transfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n`, /both/],
  [`${CHUNKED}1g\r\n`, /no size/],
  [`${CHUNKED}1\r\nab\r\n`, /longer than its size/],
])('the reply %j is refused', (text, message) => {
  expect(() => parse(text)).toThrow(message);
});

test('endless headers are refused', () => {
  expect(() => parse(OK + 'X: 1\r\n'.repeat(20_000))).toThrow(/too long/);
});
