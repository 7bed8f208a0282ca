export type { PartialReport } from '../tree/match.js';
export type { Cast } from './cast.js';
export { fromNumbers, setNumbers, toNumbers } from './numbers.js';
export type { Rename } from './rename.js';
export type { Select } from './select.js';
