import { CheckpointError, invalidArgument } from '../base/error.js';
import { type ArrayNode, formatPath, type Node, type Primitive } from '../tree/node.js';
import { walkEveryPath } from '../tree/paths.js';
import { Pattern, textOfKey } from '../tree/reshape/pattern.js';
import { checkReadable } from '../tree/unreadable.js';

interface Entry {
  readonly keys: readonly Primitive[];
  readonly node: ArrayNode;
}

const joinKeys = (keys: readonly Primitive[]): string => keys.map(textOfKey).join('.');

function parse(text: string): Pattern | undefined {
  try {
    return new Pattern(text);
  } catch {
    return undefined; // It may still be a name, such as `a[`.
  }
}

export function checkTensorPath(path: string): void {
  if (typeof path !== 'string')
    throw invalidArgument('The path of the leaf', "a string such as 'params.w'", path);
}

/** Finds a tensor by any path that `select` takes for it, or by its keys joined with dots. */
export class TensorIndex {
  readonly #byName = new Map<string, Entry[]>();

  constructor(root: Node) {
    walkEveryPath(root, (node, keys) => {
      if (node.type !== 'array') return;
      const name = joinKeys(keys);
      const entry = { keys: [...keys], node };
      if (!this.#byName.get(name)?.push(entry)) this.#byName.set(name, [entry]);
    });
  }

  /** The keys joined with dots; or the path as `inspect` has it, if that would name another. */
  nameOf(keys: readonly Primitive[]): string {
    const name = joinKeys(keys);
    const [only, other] = this.#matching(name);
    const isSound = keys.length > 0 && !other && formatPath(only.keys) === formatPath(keys);
    return isSound ? name : formatPath(keys);
  }

  has(path: string): boolean {
    return this.#matching(path).length === 1;
  }

  find(path: string, context: string): ArrayNode {
    const found = this.#matching(path);
    if (found.length === 1) {
      checkReadable(found[0].node, context, found[0].keys);
      return found[0].node;
    }
    if (found.length === 0) {
      throw new CheckpointError(
        'NOT_FOUND',
        `${context}: it has no tensor at ${path}; inspect() lists the paths`,
      );
    }
    const some = found.slice(0, 8).map(({ keys }) => formatPath(keys));
    throw new CheckpointError(
      'INVALID_ARGUMENT',
      `${context}: ${path} stands for ${found.length} tensors; give one, such as ${some.join(', ')}`,
    );
  }

  #matching(text: string): readonly Entry[] {
    const pattern = parse(text);
    const named = this.#byName.get(text);
    if (pattern === undefined) return named ?? [];
    const fits = ({ keys }: Entry): boolean => {
      const match = pattern.match(keys);
      return match?.keyCount === keys.length && !match.restOfKey?.length;
    };
    if (pattern.wildcards > 0) return named ?? [...this.#byName.values()].flat().filter(fits);
    const words = pattern.segments.map((segment) => ('text' in segment ? segment.text : ''));
    const spelt = this.#byName.get(words.join('.'))?.filter(fits) ?? [];
    const exact = spelt.length > 1 ? spelt.filter(({ keys }) => formatPath(keys) === text) : [];
    return [exact, spelt].find(({ length }) => length > 0) ?? named ?? [];
  }
}
