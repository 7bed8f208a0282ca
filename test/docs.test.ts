import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { root, startNode } from './support/child.js';
import {
  expectExamplesToWork,
  expectSamplesToWork,
  frameworkPages,
  linksOf,
  pagesWithSamples,
  referencePages,
  writtenPages,
} from './support/samples.js';

for (const page of pagesWithSamples.filter((page) => !frameworkPages.includes(page))) {
  const tags = page === 'docs/cli.md' ? ['needs-links'] : [];
  test(`the samples of ${page} compile, and run in order`, { tags }, () =>
    expectSamplesToWork(page),
  );
}

const links = ['CHANGELOG.md', 'CONTRIBUTING.md', ...writtenPages, ...referencePages].flatMap(
  linksOf,
);

test('every link within the docs leads to a file, and to its heading', () => {
  const anchorsOf = (file) =>
    [...readFileSync(file, 'utf8').matchAll(/^#+ (.*)/gm)].map(([, title]) =>
      title
        .toLowerCase()
        .replace(/[^\w -]/g, '')
        .replaceAll(' ', '-'),
    );
  const broken = links.filter(({ file, anchor }) => {
    const path = join(root, file);
    return !existsSync(path) || (anchor && !anchorsOf(path).includes(anchor));
  });
  expect(broken).toEqual([]);
});

test('the package carries every file that its docs link to', () => {
  const { files } = JSON.parse(readFileSync(join(root, 'package.json'), 'utf8'));
  const isPacked = (file) =>
    ['README.md', ...files].some((top) => `${file}/`.startsWith(`${top}/`));
  expect(links.map(({ file }) => file)).toContain('examples/serve.js');
  expect(links.filter(({ file }) => !isPacked(file))).toEqual([]);
});

test('the reference is current, and describes every public name, member and option', async () => {
  const { stderr } = await startNode(['scripts/reference/main.js', '--check']).ended;
  expect(stderr).toBe('');
});

test('each example of the reference compiles, and runs as it stands', () =>
  expectExamplesToWork(referencePages.filter((page) => page !== 'docs/reference/frameworks.md')));
