import { expect, test } from 'vitest';
import { startNode } from '../support/child.js';

test("the adapters compile with the frameworks' own types", async () => {
  const tsc = ['node_modules/typescript/bin/tsc', '-p', 'test/frameworks/types'];
  const { code, stdout } = await startNode(tsc).ended;
  expect({ code, stdout }).toEqual({ code: 0, stdout: '' });
});
