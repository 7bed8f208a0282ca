import type { Document } from '../../engine/binding.js';
import { engine, fileNames } from '../../engine/engine.js';
import { hole, type Node, type Tree, type Value } from '../../tree/node.js';
import { TextParts } from '../json.js';
import type { KeysByName } from '../orbax/prng-keys.js';

/** The file that holds the exact JavaScript tree. docs/format.md specifies it. */

function newText(): TextParts {
  return new TextParts("The tree's keys and primitives", engine().maxTreeFileBytes);
}

/** The part of the file that stays the same from save to save. Array nodes index `arrays`. */
export function encodeStructure(
  root: Node,
  arrays: readonly { readonly name: string }[],
): Buffer[] {
  const text = newText();
  const add = (node: Node): void => {
    if (node.type === 'value') {
      text.add(String(node.index));
      return;
    }
    if (node.type === 'ref') {
      text.add(`["Ref",${node.ordinal}]`);
      return;
    }
    text.add(`["${node.type === 'instance' ? 'Instance' : node.kind}",`);
    if (node.type === 'array') {
      text.add(JSON.stringify(arrays[node.index].name));
      if (node.sharding && !node.isStandIn) text.add(`,${JSON.stringify(node.sharding.info)}`);
    } else if (node.type === 'instance') {
      text.add(`${JSON.stringify(node.name)},`);
      add(node.child);
    } else {
      text.addList(node.children, add);
    }
    if (node.type === 'keyed') {
      text.add(',');
      text.addList(node.keys, (key) => addValue(text, key));
    }
    text.add(']');
  };
  add(root);
  return text.finish();
}

export function treeDocument(
  structure: readonly Buffer[],
  values: readonly Value[],
  metadata: Tree,
  keys: KeysByName = new Map(),
): Document {
  const text = newText();
  const addTree = (start: string, root: readonly Buffer[], leaves: readonly Value[]): void => {
    text.add(`${start}{"root":`);
    text.addParts(root);
    text.add(',"values":');
    text.addList(leaves, (value) => addValue(text, value));
    text.add('}');
  };
  addTree('{"tree":', structure, values);
  addTree(',"metadata":', encodeStructure(metadata.root, []), metadata.values);
  if (keys.size > 0) text.add(`,"prngKeys":${JSON.stringify([...keys])}`);
  text.add('}');
  return { name: fileNames().tree, parts: text.finish() };
}

function addValue(text: TextParts, value: Value): void {
  if (typeof value === 'string') text.addString(value);
  else text.add(JSON.stringify(tagged(value)));
}

/** The value itself if JSON has it, or else a tag and what the tag needs. */
function tagged(value: Value): unknown {
  if (value === undefined) return ['undefined'];
  if (value === hole) return ['hole'];
  if (value instanceof Date) return ['Date', value.getTime()];
  if (typeof value === 'bigint') return ['bigint', value.toString(16)];
  if (Object.is(value, -0)) return ['number', '-0'];
  return typeof value === 'number' && !Number.isFinite(value) ? ['number', String(value)] : value;
}
