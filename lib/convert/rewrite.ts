import { byteSize, checkNoBlocks } from '../base/shape.js';
import type { Tensor } from '../base/tensor.js';
import { EngineMemory } from '../device/backend.js';
import { deviceAt } from '../device/device.js';
import { DeviceTensor } from '../device/device-tensor.js';
import { Mesh } from '../device/mesh.js';
import { engine } from '../engine/engine.js';
import { runOperation, type Watch } from '../engine/operation.js';
import type { Readers } from '../engine/output-binding.js';
import { CommitFuture } from '../save/commit-future.js';
import { startSave } from '../save/save.js';
import type { SaveOptions } from '../save/save-options.js';
import { spoolDirectoryFor } from '../storage/location.js';
import { allocateLeaf, toArrayLeaf, toNativeArray } from '../tree/array-leaf.js';
import { type ArrayNode, formatPath, type Tree, walk } from '../tree/node.js';
import { markAsKey } from '../tree/prng-keys.js';
import { ArrayStandIn, InstanceStandIn } from '../tree/stand-ins.js';
import { unflatten } from '../tree/unflatten.js';
import { checkReadable } from '../tree/unreadable.js';
import type { Fill } from './fill.js';
import type { ConvertReport } from './safetensors-writer.js';

/** Room for arrays between reading and saving them: in memory if they are few, or else in a file. */
async function makeRoom(
  path: string,
  nodes: readonly ArrayNode[],
): Promise<(Tensor | DeviceTensor)[]> {
  const sizes = nodes.map(byteSize);
  if (sizes.reduce((sum, size) => sum + size, 0) <= engine().status().settings.memoryBudget / 4)
    return nodes.map((node) => allocateLeaf('Tensor', node).object as Tensor);
  const parts = await runOperation({ context: `Cannot save ${path}` }, (addon) =>
    addon.spill(spoolDirectoryFor(path), sizes),
  );
  // The engine goes by each part's own device, so this one is only a name.
  const sharding = new Mesh([deviceAt('cpu', 0)], { 'stand-in': 1 })
    .sharding()
    .withMemoryKind('disk');
  return nodes.map((node, i) => new DeviceTensor(node, sharding, [new EngineMemory(parts[i])]));
}

/** Saves a tree whose arrays `fill` gives. That is the first half of the progress. */
export async function rewrite(
  path: string,
  tree: Tree,
  options: Pick<SaveOptions, 'overwrite' | 'compression' | 'metadata' | 'signal' | 'onProgress'> & {
    readonly readers: Readers;
  },
  fill: Fill,
): Promise<ConvertReport> {
  const { overwrite, compression, metadata, signal, onProgress, readers } = options;
  const nodes: ArrayNode[] = [];
  const context = `Cannot save ${path}`;
  checkReadable(tree.root, context);
  walk(tree.root, (node, keys) => {
    if (node.type !== 'array') return;
    checkNoBlocks(node.dtype, `${context}: ${formatPath(keys)}`, 'a checkpoint');
    nodes.push(node);
  });
  const half =
    (halvesDone: number): Watch['onProgress'] =>
    (progress) => {
      const { bytes, totalBytes } = progress;
      onProgress?.({ bytes: Math.floor((halvesDone * totalBytes + bytes) / 2), totalBytes });
    };

  const tensors = await makeRoom(path, nodes);
  try {
    const parts = nodes.map((node, i) => ({
      node,
      to: toNativeArray(toArrayLeaf('Tensor', tensors[i]).contents),
    }));
    await fill(parts, { signal, onProgress: half(0) }, context);
    const standIns = new Map(
      nodes.map((node, i) => [node, new ArrayStandIn(node.kind, tensors[i])]),
    );
    for (const [{ keyImplementation }, standIn] of standIns)
      if (keyImplementation) markAsKey(standIn, keyImplementation);
    const state = unflatten(tree, {
      array: (node) => standIns.get(node),
      instance: ({ name }, inner) => new InstanceStandIn(name, inner),
    });
    const save = startSave({
      path,
      readers,
      trees: new Map([['', state]]),
      options: {
        ...{ overwrite, compression, metadata, signal },
        onProgress: half(1),
        snapshot: 'borrow',
        warnAfterMs: false,
      },
      calledAt: performance.now(),
    });
    const { bytes, storedBytes } = await new CommitFuture(save);
    return { path, format: 'tensorkeep', tensorCount: nodes.length, bytes, storedBytes };
  } finally {
    for (const tensor of tensors) if (tensor instanceof DeviceTensor) tensor.dispose();
  }
}
