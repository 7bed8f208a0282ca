export type { Cast } from './cast.js';
