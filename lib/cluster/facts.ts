import { createHash } from 'node:crypto';
import { limits } from '../base/limits.js';
import { formatSpec } from '../base/shape.js';
import { describe } from '../base/text.js';
import type { Sharding } from '../device/sharding.js';
import { TextParts } from '../formats/json.js';
import { formatPath, type Node, type Value, walk } from '../tree/node.js';

export interface ItemFacts {
  readonly name: string;
  readonly flat: { readonly values: readonly Value[] };
  /** The same object for each save of one structure. */
  readonly plan: {
    readonly root: Node;
    readonly options: { readonly compress: boolean; readonly replicas: object };
  };
}

interface Outline {
  readonly name: string;
  readonly text: Buffer[];
  readonly valuePaths: string[];
}

const outlines = new WeakMap<object, Outline>();

const digestOf = (text: string): string =>
  createHash('sha256').update(text, 'utf16le').digest('hex').slice(0, 12);

function outlineOf({ name, plan: { root, options } }: ItemFacts): Outline {
  const text = new TextParts("The tree's paths", limits.orbaxTreeBytes);
  const shardings = new Map<Sharding, string>();
  const where = (sharding: Sharding): string => {
    const devices = (): string =>
      sharding.isInCluster ? ` on the devices ${digestOf(sharding.key)}` : '';
    return (
      shardings.get(sharding) ??
      (shardings
        .set(sharding, `, sharded ${JSON.stringify(sharding.info)}${devices()}`)
        .get(sharding) as string)
    );
  };
  const valuePaths: string[] = [];
  const prefix = name === '' ? '' : `${name}: `;
  text.add(
    `${prefix}the options\t${JSON.stringify({ compress: options.compress, ...options.replicas })}\n`,
  );
  walk(root, (node, keys) => {
    const path = prefix + formatPath(keys);
    if (node.type === 'value') valuePaths[node.index] = path;
    else if (node.type === 'array')
      text.add(`${path}\t${formatSpec(node)}${node.sharding ? where(node.sharding) : ''}\n`);
    else if (node.type === 'ref') text.add(`${path}\tthe same object as node ${node.ordinal}\n`);
    else if (node.type === 'instance')
      text.add(`${path} (its class)\t${JSON.stringify(node.name)}\n`);
    else text.add(`${path}\t${node.kind}\n`);
  });
  return { name, text: text.finish(), valuePaths };
}

function spell(value: Value): string {
  if (value instanceof Date) return `the date ${value.toJSON()}`;
  return (
    describe(value) +
    (typeof value === 'string' && value.length > 60 ? ` (${digestOf(value)})` : '')
  );
}

/**
 * All that the processes of a save must agree on, but for the tensors' values. Each line has a
 * path, a tab, and what is there. Only a digest travels, unless they disagree.
 */
export function factsOf(path: string, items: readonly ItemFacts[]): Buffer[] {
  const text = new TextParts("The tree's paths", limits.orbaxTreeBytes);
  text.add(`the path\t${JSON.stringify(path)}\n`);
  for (const item of items) {
    if (outlines.get(item.plan)?.name !== item.name) outlines.set(item.plan, outlineOf(item));
    const outline = outlines.get(item.plan) as Outline;
    text.addParts(outline.text);
    for (const [i, value] of item.flat.values.entries())
      text.add(`${outline.valuePaths[i]}\t${spell(value)}\n`);
  }
  return text.finish();
}
