// `tensorkeep bench gpu`, on the test double of the driver. No time is asserted.
import { readdirSync } from 'node:fs';
import { expect, test } from 'vitest';
import { cli } from '../support/child.js';
import { scratch } from '../support/files.js';

const flags = (directory) => ['--size', '8MB', '--runs', '1', '--dir', directory];

test('it times each snapshot mode beside the plain copy, and names the double', async () => {
  const directory = scratch();
  const { code, stdout } = await cli('bench', 'gpu', ...flags(directory));
  expect(code).toBe(0);
  expect(stdout).toContain('THE DRIVER IS THE TEST DOUBLE');
  for (const mode of ['copy', 'borrow', 'device'])
    expect(stdout).toMatch(new RegExp(`tensorkeep, ${mode}( +-?[\\d.]+ ms){6}`));
  expect(stdout).toMatch(/plain pinned copy +[\d.]+ ms/);
  expect(stdout).toContain('peers start cold');
  expect(readdirSync(directory)).toEqual([]);
});

test('its JSON shows that the whole state went through spare memory', async () => {
  const { gpu } = JSON.parse((await cli('bench', 'gpu', '--json', ...flags(scratch()))).stdout);
  expect(gpu.isDouble).toBe(1);
  expect(gpu.spareBytes).toBeGreaterThanOrEqual(gpu.bytes);
});
