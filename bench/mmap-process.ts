// A process of `bench mmap`. It maps the file that it is given, if any, touches every page, and waits.

import { restore, type Tensor } from '../lib/index.js';

const [file] = process.argv.slice(2);
const model = file ? await restore<Record<string, Tensor>>(file, { mmap: true }) : {};
let sum = 0;
for (const { data } of Object.values(model)) {
  const bytes = new Uint8Array(data.buffer);
  for (let at = 0; at < bytes.length; at += 4096) sum += bytes[at];
}
process.on('message', () => model); // Keeps both the process and the model alive.
process.send?.(sum);
