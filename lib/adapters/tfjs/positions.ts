// Which saved layer each layer of a model gets, going by their names and their order alone.

/** Nothing for a layer that the user has not named. */
type Names = readonly (string | undefined)[];

/** For each of the model's layers, the position of its saved one, if it has one. */
export type Positions = (number | undefined)[];

/** Equal names go together, unless one side has that name twice. The rest are left free. */
function byName(names: Names, savedNames: Names) {
  const soleIn = (all: Names): Map<string | undefined, number | undefined> => {
    const found = new Map<string | undefined, number | undefined>();
    for (const [i, name] of all.entries()) found.set(name, found.has(name) ? undefined : i);
    found.delete(undefined);
    return found;
  };
  const [own, saved] = [soleIn(names), soleIn(savedNames)];
  const positions: Positions = names.map((name) =>
    own.get(name) === undefined ? undefined : saved.get(name),
  );
  const taken = new Set(positions);
  return {
    positions,
    free: [...names.keys()].filter((i) => positions[i] === undefined),
    savedFree: [...savedNames.keys()].filter((i) => !taken.has(i)),
  };
}

/**
 * For the same model. The layers that no name pairs go in order, also if only one side names them;
 * but of two that have different names, one has replaced the other, and gets nothing.
 */
export function positionsInSameModel(names: Names, savedNames: Names): Positions {
  const { positions, free, savedFree } = byName(names, savedNames);
  for (const [nth, i] of free.entries()) {
    if (names[i] === undefined || savedNames[savedFree[nth]] === undefined)
      positions[i] = savedFree[nth];
  }
  return positions;
}

/**
 * For a changed model. A name that only one side has marks a layer that was added, removed or
 * replaced, and the counts tell which. Gives nothing if they do not, and that matters.
 */
export function positionsInChangedModel(names: Names, savedNames: Names): Positions | undefined {
  const isUnnamed = (name: string | undefined): boolean => name === undefined;
  // Names tell nothing if one side has them all and the other none, as in an old checkpoint.
  const isOneSided = (a: Names, b: Names): boolean => a.every(isUnnamed) && !b.some(isUnnamed);
  if (isOneSided(names, savedNames) || isOneSided(savedNames, names))
    return positionsInSameModel(names, savedNames);

  const { positions, free, savedFree } = byName(names, savedNames);
  const inOrder = (own: number[], saved: number[]): Positions => {
    const result = [...positions];
    for (const [nth, i] of own.entries())
      if (isUnnamed(names[i]) && isUnnamed(savedNames[saved[nth]])) result[i] = saved[nth];
    return result;
  };
  const unnamed = free.filter((i) => isUnnamed(names[i]));
  const savedUnnamed = savedFree.filter((i) => isUnnamed(savedNames[i]));
  const ifAdded = inOrder(unnamed, savedUnnamed);
  const ifReplaced = inOrder(free, savedFree);
  if (unnamed.length === savedUnnamed.length) return ifAdded;
  if (free.length === savedFree.length) return ifReplaced;
  const agree = ifReplaced.every((at, i) => at === undefined || at === ifAdded[i]);
  return agree ? ifReplaced : undefined;
}
