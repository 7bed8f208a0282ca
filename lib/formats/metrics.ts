import type { Document } from '../engine/binding.js';
import { fileNames } from '../engine/engine.js';
import { parsePythonJson, spellNumber, spellString } from './python-json.js';

/** What was measured at a step. Only finite numbers and bigints count in a comparison. */
export type Metrics = Readonly<Record<string, unknown>>;

export interface Ranking {
  readonly metric: string;
  /** Whether the least or the greatest value is the best. */
  readonly mode: 'min' | 'max';
}

export const isSameRanking = (a: Ranking, b: Ranking): boolean =>
  a.metric === b.metric && a.mode === b.mode;

/** Whether a value may stand under a ranked metric. NaN and no value at all may, and rank last. */
export const isRankable = (value: unknown): boolean =>
  typeof value === 'number' || typeof value === 'bigint' || value === undefined || value === null;

/** As Python writes JSON, since Orbax compares these values. */
export function metricsDocument(metrics: Metrics): Document {
  const spell = (value: unknown): string => {
    if (typeof value === 'number' || typeof value === 'bigint') return spellNumber(value);
    return typeof value === 'string' ? spellString(value) : String(value ?? null);
  };
  const entries = Object.entries(metrics).map(
    ([name, value]) => `${spellString(name)}:${spell(value)}`,
  );
  return { name: fileNames().metrics, parts: [Buffer.from(`{${entries}}`)] };
}

/** Throws if the text is neither empty nor JSON. */
export function parseMetrics(text: string): Metrics {
  return Object(parsePythonJson(text || '{}')) as Metrics;
}
