export type { Format } from '../checkpoint/contents.js';
export { type ConvertOptions, convert } from './convert.js';
export { type ExportOptions, exportSafetensors } from './export.js';
export type { ConvertReport } from './safetensors-writer.js';
