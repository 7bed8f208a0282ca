import fc from 'fast-check';
import { randomTensor, storage } from './data.js';

export const seed = Number(process.env.TEST_SEED ?? 20_261_225);

export const anyDType = fc.constantFrom(...Object.keys(storage));

/** Keys that mean something to a path, a store, JSON, Python or a prototype. */
export const anyKey = fc.oneof(
  fc.constantFrom(
    '',
    'a',
    'b',
    'a.b',
    'a.0',
    '0',
    '.',
    '..',
    '/',
    'a/',
    '/a',
    'a/c',
    'a/c/0',
    'c',
    'zarr.json',
    '~',
    '%',
    '%2E',
    '__proto__',
    'constructor',
    'toString',
    'value',
    "', '",
    '\0',
    '\ud800',
    '\n',
  ),
  fc.string({ unit: 'binary', maxLength: 6 }),
  fc.string({ unit: fc.constantFrom(...'ab./~%0c'), maxLength: 4 }),
);

export const anyPrimitive = fc.oneof(
  fc.constantFrom(null, undefined, true, false, -0, Number.NaN, 2n ** 63n, -(2n ** 63n)),
  fc.double(),
  fc.integer(),
  fc.bigInt(),
  anyKey,
);

const anyTensor = fc
  .tuple(anyDType, fc.array(fc.nat(9), { maxLength: 4 }), fc.nat())
  .map(([dtype, shape, bits]) => randomTensor(dtype, shape, bits));

const anyBareArray = fc.oneof(
  anyTensor.map(({ data }) => data),
  fc.uint8ClampedArray(),
  fc.uint8Array().map((bytes) => Buffer.from(bytes)),
  fc.uint8Array().map((bytes) => bytes.buffer),
  fc.uint8Array().map((bytes) => new DataView(bytes.buffer)),
);

export const anyTree = fc.letrec((tie) => {
  const entries = (key) => fc.array(fc.tuple(key, tie('tree')), { maxLength: 4 });
  return {
    tree: fc.oneof(
      { maxDepth: 4 },
      fc.oneof(anyTensor, anyBareArray, anyPrimitive, fc.date({ noInvalidDate: true })),
      entries(anyKey).map(Object.fromEntries),
      entries(anyKey).map((pairs) => Object.setPrototypeOf(Object.fromEntries(pairs), null)),
      entries(fc.oneof(anyKey, anyPrimitive)).map((pairs) => new Map(pairs)),
      fc.oneof(
        fc.array(tie('tree'), { maxLength: 4 }),
        fc.sparseArray(tie('tree'), { maxLength: 4 }),
        entries(tie('tree')).map((pairs) => new Map(pairs)),
        fc.array(tie('tree'), { maxLength: 3 }).map((items) => new Set(items)),
      ),
    ),
  };
}).tree;
