import { printable } from '../base/text.js';
import type { Primitive } from './node.js';

/** A place in a tree as JavaScript would spell it, such as `params.layers[3]["a.b"]`. */
export function formatPath(path: readonly Primitive[]): string {
  if (path.length === 0) return '(root)';
  return path
    .map((key, depth) => {
      if (typeof key !== 'string') return `[${key}${typeof key === 'bigint' ? 'n' : ''}]`;
      if (!/^[A-Za-z_$][\w$]*$/.test(key)) return `[${printable(JSON.stringify(key))}]`;
      return depth === 0 ? key : `.${key}`;
    })
    .join('');
}
