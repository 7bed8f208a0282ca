import { type Box, elementCount, type Shape } from '../base/shape.js';

/**
 * Cuts an array into boxes of whole chunks, so that reading them in turn reads no chunk twice. Each
 * has at most `mostElements`, unless it is a single chunk.
 */
export function* cutIntoPieces(shape: Shape, chunk: Shape, mostElements: number): Generator<Box> {
  if (elementCount(shape) === 0) return;
  const piece = shape.map((length, axis) => Math.min(length, chunk[axis]));
  for (let axis = shape.length - 1; axis >= 0; axis--) {
    const times = Math.max(Math.floor(mostElements / elementCount(piece)), 1);
    piece[axis] = Math.min(piece[axis] * times, shape[axis]);
  }
  const start = shape.map(() => 0);
  for (let axis = 0; axis >= 0; ) {
    yield {
      start: [...start],
      shape: piece.map((length, i) => Math.min(length, shape[i] - start[i])),
    };
    for (axis = shape.length - 1; axis >= 0; axis--) {
      start[axis] += piece[axis];
      if (start[axis] < shape[axis]) break;
      start[axis] = 0;
    }
  }
}
