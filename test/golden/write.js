// Writes the golden checkpoint of a new format version. Usage: node test/golden/write.js VERSION
import { save } from 'tensorkeep';
import { metadata, state } from './state.js';

await save(new URL(`v${process.argv[2]}`, import.meta.url), state, { metadata });
