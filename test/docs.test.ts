import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { expect, test } from 'vitest';
import { root } from './support/child.js';
import { expectSamplesToWork, frameworkPages, pagesWithSamples } from './support/samples.js';

for (const page of pagesWithSamples.filter((page) => !frameworkPages.includes(page))) {
  const tags = page === 'docs/cli.md' ? ['needs-links'] : [];
  test(`the samples of ${page} compile, and run in order`, { tags }, () =>
    expectSamplesToWork(page),
  );
}

test('every link within the docs leads to a file, and to its heading', () => {
  const anchorsOf = (file) =>
    [...readFileSync(file, 'utf8').matchAll(/^#+ (.*)/gm)].map(([, title]) =>
      title
        .toLowerCase()
        .replace(/[^\w -]/g, '')
        .replaceAll(' ', '-'),
    );
  const docs = readdirSync(join(root, 'docs')).map((name) => `docs/${name}`);
  const broken = ['README.md', 'CHANGELOG.md', 'CONTRIBUTING.md', ...docs].flatMap((page) =>
    [...readFileSync(join(root, page), 'utf8').matchAll(/\]\((?!https?:)([^)# ]*)#?([^) ]*)\)/g)]
      .filter(([, path, anchor]) => {
        const file = path ? join(root, dirname(page), path) : join(root, page);
        return !existsSync(file) || (anchor && !anchorsOf(file).includes(anchor));
      })
      .map(([link]) => `${page}: ${link}`),
  );
  expect(broken).toEqual([]);
});
