/** The classes by which Orbax writes and reads the items of a step, as _CHECKPOINT_METADATA names them. */

const PACKAGE = 'orbax.checkpoint._src.handlers';

export const TREE_HANDLER = `${PACKAGE}.standard_checkpoint_handler.StandardCheckpointHandler`;
export const JSON_HANDLER = `${PACKAGE}.json_checkpoint_handler.JsonCheckpointHandler`;

/** The file in which that handler keeps its value. */
export const JSON_FILE = 'metadata';

const classOf = (handler: string): string => handler.slice(handler.lastIndexOf('.') + 1);

/** True also of '', since steps that are too old to name their handlers mostly hold trees. */
export const isTreeHandler = (handler: string): boolean =>
  /^((Standard|PyTree)(Checkpoint)?Handler)?$/.test(classOf(handler));

export const isJsonHandler = (handler: string): boolean =>
  /^Json(Checkpoint)?Handler$/.test(classOf(handler));

/** The names under which Orbax's handlers for JSON save by default. */
export const isJsonFileName = (name: string): boolean => name === JSON_FILE || name === 'data.json';

const INNER_DIRECTORIES = new Map([
  ['JaxRandomKeyCheckpointHandler', 'jax_random_key'],
  ['NumpyRandomKeyCheckpointHandler', 'np_random_key'],
]);

/** The handlers for random keys put their tree in this directory, and some JSON in another beside it. */
export const innerDirectoryOf = (handler: string): string | undefined =>
  INNER_DIRECTORIES.get(classOf(handler));

/** Whether the item is one array, which Orbax puts into a tree of one leaf. */
export const wrapsOneArray = (handler: string): boolean =>
  /^(Array|JaxRandomKey)CheckpointHandler$/.test(classOf(handler));

/**
 * Whether an entry of a step is about the step, and no part of what was saved: a manager's metrics,
 * or the `descriptor` that some builds of Orbax name, with or without writing it.
 */
export function isAboutStep(name: string, handler: string): boolean {
  if (name === 'metrics') return /Json|Metrics|^$/.test(classOf(handler));
  return name === 'descriptor' && /Descriptor/.test(classOf(handler));
}
