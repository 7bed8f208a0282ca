import { thisPackage } from './package.js';

export const version: string = thisPackage().version;
