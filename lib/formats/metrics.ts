import type { Document } from '../engine/binding.js';
import { fileNames } from '../engine/engine.js';

/** What was measured at a step. Only finite numbers count in a comparison. */
export type Metrics = Readonly<Record<string, unknown>>;

/** As Python writes JSON, with NaN and Infinity bare, since Orbax compares these values. */
export function metricsDocument(metrics: Metrics): Document {
  const spell = (value: unknown): string =>
    typeof value === 'number' || typeof value === 'bigint'
      ? String(value)
      : (JSON.stringify(value) ?? 'null');
  const entries = Object.entries(metrics).map(
    ([name, value]) => `${JSON.stringify(name)}:${spell(value)}`,
  );
  return { name: fileNames().metrics, parts: [Buffer.from(`{${entries}}`)] };
}

/** Reads JSON that may have Python's bare NaN and Infinity. Throws if it is not that. */
export function parsePythonJson(text: string): unknown {
  const mark = `\0${Math.random()}`;
  const quoted = text.replace(/"(?:[^"\\]|\\.)*"|(NaN|-?Infinity)/g, (token, bare) =>
    bare ? JSON.stringify(mark + bare) : token,
  );
  return JSON.parse(quoted, (_, value) =>
    typeof value === 'string' && value.startsWith(mark) ? Number(value.slice(mark.length)) : value,
  );
}

/** Nothing if the text is malformed. */
export function parseMetrics(text: string): Metrics | undefined {
  try {
    return Object(parsePythonJson(text || '{}')) as Metrics;
  } catch {
    return undefined;
  }
}
