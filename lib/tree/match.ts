import { Device } from '../device/device.js';
import { DeviceTensor } from '../sharding/device-tensor.js';
import { shardingOn } from '../sharding/mesh.js';
import { Sharding } from '../sharding/sharding.js';
import { callerError, type Problem } from '../support/error.js';
import { describe } from '../support/text.js';
import { isDType } from '../tensor/dtype.js';
import { formatSpec, isShape, sameShape, type TensorSpec } from '../tensor/shape.js';
import { adapt, adviceOnForeign } from './adapters.js';
import { type ArrayLeaf, isArrayKind, toArrayLeaf } from './array-leaf.js';
import { codecOf } from './classes.js';
import { type Container, isPrimitive, openContainer } from './container.js';
import { flatten } from './flatten.js';
import { type BuiltInKind, builtInKindOf } from './kinds.js';
import {
  type ArrayNode,
  hole,
  type KeyedNode,
  type ListNode,
  type Node,
  type Primitive,
  someNode,
} from './node.js';
import { formatPath } from './path.js';

/** `into` wants the template's own leaves; `like` only their kinds, so it also takes specs. */
export type TemplateMode = 'into' | 'like';

export interface Match {
  /** The saved structure, with the template's kinds of leaf. Meaningless if there are problems. */
  readonly root: Node;
  /** For `into`, the template's leaves by array index. */
  readonly targets: ReadonlyMap<number, ArrayLeaf>;
  readonly problems: readonly Problem[];
}

/** Compares a saved structure with a template, and finds every difference. Changes nothing. */
export function matchTemplate(saved: Node, template: unknown, mode: TemplateMode): Match {
  const matcher = new Matcher(
    mode,
    someNode(saved, ({ type }) => type === 'ref'),
  );
  try {
    return {
      root: matcher.visit(saved, template),
      targets: matcher.targets,
      problems: matcher.problems,
    };
  } catch (error) {
    throw callerError(`Cannot use the template at ${formatPath(matcher.path)}`, error);
  }
}

const isObject = (item: unknown): item is object => typeof item === 'object' && item !== null;

function kindOf(item: unknown): BuiltInKind | undefined {
  return isObject(item) ? builtInKindOf(Object.getPrototypeOf(item)) : undefined;
}

function isSpec(item: unknown): item is TensorSpec {
  return (
    kindOf(item) === 'Object' &&
    isShape((item as TensorSpec).shape) &&
    isDType((item as TensorSpec).dtype)
  );
}

function shardingOf(spec: TensorSpec): Sharding | undefined {
  const { sharding } = spec as { sharding?: unknown };
  if (sharding === undefined || sharding instanceof Sharding) return sharding;
  if (sharding instanceof Device) return shardingOn(sharding);
  throw new Error(
    `its sharding must come from mesh.sharding() or be a device, but is ${describe(sharding)}`,
  );
}

/** Kinds that can stand for each other. */
function familyOf(kind: Container['kind']): string {
  return { BareObject: 'Object', MapEntries: 'Map' }[kind as string] ?? kind;
}

function describeNode(node: Node): string {
  if (node.type === 'ref') return describeNode(node.target);
  if (node.type === 'array') return formatSpec(node);
  if (node.type === 'value') return 'a primitive or a Date';
  return `an instance of ${node.type === 'instance' ? node.name : familyOf(node.kind)}`;
}

class Matcher {
  readonly targets = new Map<number, ArrayLeaf>();
  readonly problems: Problem[] = [];
  readonly path: Primitive[] = [];
  readonly #mode: TemplateMode;

  /** If the checkpoint has shared objects: what each node became, for each item that it met. */
  readonly #met: Map<Node, Map<unknown, Node>> | undefined;
  readonly #holdsArrays = new Map<Node, boolean>();
  #lastCopyIndex = 0;

  constructor(mode: TemplateMode, hasRefs: boolean) {
    this.#mode = mode;
    this.#met = hasRefs ? new Map() : undefined;
  }

  /** What the checkpoint shares stays shared where the template shares it too, and is copied elsewhere. */
  visit(node: Node, item: unknown): Node {
    const saved = node.type === 'ref' ? node.target : node;
    if (this.#met === undefined || saved.type === 'value') return this.#compare(saved, item);
    const results = this.#met.get(saved) ?? new Map<unknown, Node>();
    this.#met.set(saved, results);
    const target = results.get(item);
    if (target) return { type: 'ref', target, ordinal: -1 };
    const isCopy = saved.type === 'array' && results.size > 0;
    const result = this.#compare(
      isCopy ? { ...saved, source: saved.index, index: --this.#lastCopyIndex } : saved,
      item,
    );
    results.set(item, result);
    return result;
  }

  #hasArrays(saved: Node): boolean {
    if (!this.#holdsArrays.has(saved)) {
      this.#holdsArrays.set(
        saved,
        someNode(
          saved,
          (node) => node.type === 'array' || (node.type === 'ref' && this.#hasArrays(node.target)),
        ),
      );
    }
    return this.#holdsArrays.get(saved) as boolean;
  }

  #compare(saved: Node, item: unknown): Node {
    const kind = kindOf(item);
    switch (saved.type) {
      case 'value':
        return isPrimitive(item) || item === hole || kind === 'Date'
          ? saved
          : this.#differ(saved, item);
      case 'ref':
        return this.visit(saved, item);
      case 'array':
        return this.#array(saved, item, kind);
      case 'instance': {
        const codec =
          kind === undefined && !isPrimitive(item) ? codecOf(item as object) : undefined;
        // Plain data in the template asks for plain data, which needs no class.
        if (codec === undefined) return this.visit(saved.child, item);
        if (codec.name !== saved.name) return this.#differ(saved, item);
        if (codec.opaque) return { ...saved, template: item as object };
        return { ...saved, child: this.visit(saved.child, codec.save(item as object)) };
      }
      default:
        return this.#container(saved, item, openContainer(kind, item as object));
    }
  }

  #array(saved: ArrayNode, item: unknown, kind: BuiltInKind | undefined): Node {
    const leaf = isArrayKind(kind) ? toArrayLeaf(kind, item as object) : undefined;
    const adapted = kind === undefined && isObject(item) ? adapt(item) : undefined;
    const wanted = leaf ?? adapted ?? (this.#mode === 'like' && isSpec(item) ? item : undefined);
    if (wanted === undefined) return this.#differ(saved, item);
    if (wanted.dtype !== saved.dtype || !sameShape(wanted.shape, saved.shape)) {
      this.#report(`the checkpoint has ${formatSpec(saved)}, the template ${formatSpec(wanted)}`);
    }
    if (leaf && this.#mode === 'into') {
      if (item instanceof DeviceTensor) item.check('write');
      this.targets.set(saved.index, leaf);
    }
    const sharding = shardingOf(wanted);
    sharding?.boxes(wanted.shape);
    return { ...saved, kind: leaf?.kind ?? 'Tensor', sharding, adapted };
  }

  #container(saved: KeyedNode | ListNode, item: unknown, container: Container | undefined): Node {
    if (container === undefined || familyOf(container.kind) !== familyOf(saved.kind)) {
      return this.#differ(saved, item);
    }
    // A collection without tensors, such as a history of losses, is data and not structure.
    if (
      familyOf(saved.kind) !== 'Object' &&
      !this.#hasArrays(saved) &&
      flatten(item, 'within it', true).contents.length === 0
    ) {
      return saved;
    }
    if ((saved.type === 'keyed') !== (container.keys !== undefined)) {
      this.#report('one of the two Maps has objects as keys and the other does not');
      return saved;
    }

    const unmatched = new Map(
      container.items.map((child, i) => [container.keys ? container.keys[i] : i, child]),
    );
    const depth = this.path.push(0) - 1;
    const children = saved.children.map((child, i) => {
      const key = saved.type === 'keyed' ? saved.keys[i] : i;
      const counterpart = unmatched.get(key);
      this.path[depth] = key;
      if (unmatched.delete(key)) return this.visit(child, counterpart);
      this.#report('is in the checkpoint but not in the template');
      return child;
    });
    for (const key of unmatched.keys()) {
      this.path[depth] = key;
      this.#report('is in the template but not in the checkpoint');
    }
    this.path.pop();
    return { ...saved, children };
  }

  #differ(saved: Node, item: unknown): Node {
    const advice = isObject(item) && !adapt(item) && adviceOnForeign(item);
    this.#report(
      `the checkpoint has ${describeNode(saved)}, the template ${describe(item)}${advice ? `; ${advice}` : ''}`,
    );
    return saved;
  }

  #report(message: string): void {
    this.problems.push({ path: formatPath(this.path), message });
  }
}
