// The libFuzzer target for the JSON metadata. Any input gives a tree or a CheckpointError.

import { CheckpointError } from '../../dist/lib/base/error.js';
import { parseMetrics } from '../../dist/lib/formats/metrics.js';
import { parseTreeFile } from '../../dist/lib/formats/tensorkeep/tree-file-reader.js';
import { parseOwnArrayType } from '../../dist/lib/formats/zarr/document.js';
import { formatPath, walk } from '../../dist/lib/tree/node.js';
import { unflatten } from '../../dist/lib/tree/unflatten.js';

const findArray = (name) =>
  name.length > 12 ? undefined : { shape: [2], dtype: 'uint8', index: name.length };

function readTree(bytes) {
  for (const tree of Object.values(parseTreeFile(bytes, findArray))) {
    walk(tree.root, (_, path) => formatPath(path));
    unflatten(tree);
  }
}

function readArrayType(bytes) {
  const { shape, chunkShape } = parseOwnArrayType(bytes.toString());
  const chunks = shape.reduce(
    (count, length, axis) => count * Math.ceil(length / chunkShape[axis]),
    1,
  );
  if (!Number.isSafeInteger(chunks)) throw new Error('A chunk count overflowed');
}

/** The classifier calls a step damaged whose metrics are not JSON. */
function readMetrics(bytes) {
  try {
    parseMetrics(bytes.toString());
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
  }
}

export function fuzz(bytes) {
  for (const read of [readTree, readArrayType, readMetrics]) {
    try {
      read(bytes);
    } catch (error) {
      if (!(error instanceof CheckpointError)) throw error;
    }
  }
  if (Object.keys(Object.prototype).length > 0) throw new Error('A prototype was polluted');
}
