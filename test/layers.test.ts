import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join, relative } from 'node:path';
import { expect, test } from 'vitest';
import { root } from './support/child.js';

/** Each directory may use only those before it, as in docs/architecture.md. Types may come from anywhere. */
test.each([
  [
    'lib',
    'support tensor engine storage device sharding tree webgpu format reshape placement foreign cluster checkpoint adapters interop manager cli',
    /^(?:import|export) (?!type )[^;]*?from '(\.[^']*)'/gm,
  ],
  [
    'native',
    'base system slicing codec ocdbt storage device checkpoint engine probe binding',
    /^#include "(.*)"/gm,
  ],
])('the imports of %s point one way', (top, order, pattern) => {
  const base = join(root, top);
  const layerOf = (path) => order.split(' ').indexOf(path.split('/')[0]);
  const files = readdirSync(base, { recursive: true }).filter((file) => /\/.*\.\w+$/.test(file));
  const upward = files.flatMap((file) =>
    [...readFileSync(join(base, file), 'utf8').matchAll(pattern)]
      .map(([, target]) =>
        top === 'lib' ? relative(base, join(base, dirname(file), target)) : target,
      )
      .filter((target) => layerOf(target) > layerOf(file))
      .map((target) => `${file} uses ${target}`),
  );
  expect(files.length).toBeGreaterThan(50);
  expect(upward).toEqual([]);
});
