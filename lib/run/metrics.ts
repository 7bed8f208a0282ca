import { mapValues } from '../base/group.js';
import { engine, fileNames } from '../engine/engine.js';
import type { Document } from '../engine/records.js';
import { withinBudget } from '../format/json-cost.js';
import { encodePythonJson, parsePythonJson } from '../format/python-json.js';
import type { PythonTypes } from '../format/python-view.js';

/**
 * The metrics of a step are what was measured at it. Only finite numbers and bigints count in a
 * comparison.
 */
export type Metrics = Readonly<Record<string, unknown>>;

/** A Ranking [orders steps](docs/manager.md#ranking) by a metric. */
export interface Ranking {
  /** The metric's name, as in the `metrics` of a save. */
  readonly metric: string;
  /** Whether the least or the greatest value is the best. */
  readonly mode: 'min' | 'max';
}

export const isSameRanking = (a: Ranking, b: Ranking): boolean =>
  a.metric === b.metric && a.mode === b.mode;

/** Whether a value may stand under a ranked metric. NaN and no value at all may, and rank last. */
export const isRankable = (value: unknown): boolean =>
  typeof value === 'number' || typeof value === 'bigint' || value === undefined || value === null;

/** The metrics as Python writes JSON, since Orbax compares these values. */
export function metricsDocument(metrics: Metrics, types?: PythonTypes): Document {
  const { parts } = encodePythonJson(
    mapValues(metrics, (value) => value ?? null),
    { subject: 'the metrics', maxBytes: engine().maxStepFileBytes, types },
  );
  return { name: fileNames().metrics, parts };
}

export const encodeMetrics = (metrics: Metrics): string =>
  Buffer.concat(metricsDocument(metrics).parts).toString();

/** Throws if the text is neither empty nor JSON. */
export function parseMetrics(text: string): Metrics {
  return Object(parsePythonJson(withinBudget(text || '{}'))) as Metrics;
}
