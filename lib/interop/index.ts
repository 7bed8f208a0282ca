export type { Format } from '../checkpoint/contents.js';
