import type { Node, ValueNode } from './node.js';

/** Stands where a selection has left something out. A template keeps what it has there. */
export const leftOut: ValueNode = { type: 'value', index: -1 };

/** Stands in an array where renaming has put nothing. */
export const gap: ValueNode = { type: 'value', index: -2 };

export const isOmitted = (node: Node): boolean => node === leftOut || node === gap;
