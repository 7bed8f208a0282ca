import { expect, test } from 'vitest';
import { startNode } from '../support/child.js';
import { expectExamplesToWork, expectSamplesToWork, frameworkPages } from '../support/samples.js';

test("the adapters compile with the frameworks' own types", async () => {
  const tsc = ['node_modules/typescript/bin/tsc', '-p', 'test/frameworks/types'];
  const { code, stdout } = await startNode(tsc).ended;
  expect({ code, stdout }).toEqual({ code: 0, stdout: '' });
});

test.each(frameworkPages)('the samples of %s compile with them, and run', expectSamplesToWork);

test("each example of the adapters' reference compiles with them, and runs", () =>
  expectExamplesToWork(['docs/reference/frameworks.md']));
