/** The limits that docs/durability.md states, but for those that the addon exports. Saving and reading enforce the same ones. */
export const limits = {
  /** Containers around a leaf. */
  depth: 256,
  /** Leaves and containers together. */
  nodes: 4_000_000,
  rank: 32,

  /** Orbax's description of the tree, which spells out the whole path of every leaf. */
  orbaxTreeBytes: 2 * 2 ** 30,
  /** The `metadata` option, as JSON. */
  metadataBytes: 16 * 2 ** 20,
  /** The keys on the way to a leaf, joined. OCDBT's keys end at 65,535. */
  nameBytes: 60_000,
} as const;
