// Saves `adam` to a store and restores it, and moves the same stored bytes with the AWS SDK, 16 requests
// at a time. An http:// endpoint is also measured as if it were far away.
// Usage: node dist/bench/s3.js s3://bucket/prefix [bytes] [runs]
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { mkdtempSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Worker } from 'node:worker_threads';
import {
  DeleteObjectCommand,
  GetObjectCommand,
  paginateListObjectsV2,
  S3Client,
} from '@aws-sdk/client-s3';
import { Upload } from '@aws-sdk/lib-storage';
import { formatBytes } from '../lib/base/text.js';
import { CheckpointManager, configureS3, restore, save } from '../lib/index.js';
import { resolveLocation } from '../lib/storage/location.js';
import { checkRestoreInto } from './node-contenders.js';
import { showingProgress } from './progress.js';
import { milliseconds, ratio } from './report.js';
import { measureInTurns, median, processorTimed, timed } from './rounds.js';
import type { SlowLink } from './slow-link.js';
import { copyOf, generate, leafSpecs, perturb, type State } from './workloads.js';

const [location, size, runs = '5'] = process.argv.slice(2);
if (!location?.startsWith('s3://')) {
  console.error('Usage: node dist/bench/s3.js s3://bucket/prefix [bytes] [runs]');
  process.exit(2);
}
const url = `${resolveLocation(location)}/tensorkeep-bench-${randomUUID()}`;
const [Bucket, ...parts] = url.slice('s3://'.length).split('/');
const Prefix = `${parts.join('/')}/`;
const { AWS_ENDPOINT_URL, AWS_ENDPOINT_URL_S3 } = process.env;
const client = new S3Client({ forcePathStyle: Boolean(AWS_ENDPOINT_URL_S3 || AWS_ENDPOINT_URL) });

/** All files of a checkpoint of the state, end to end and in memory. */
async function storedBytesOf(state: State): Promise<Buffer> {
  const directory = mkdtempSync(join(tmpdir(), 'tensorkeep-bench-'));
  try {
    await save(directory, state);
    const paths = readdirSync(directory, { recursive: true, encoding: 'utf8' }).map((name) =>
      join(directory, name),
    );
    return Buffer.concat(
      paths.filter((path) => statSync(path).isFile()).map((path) => readFileSync(path)),
    );
  } finally {
    rmSync(directory, { recursive: true });
  }
}

async function removeAll(): Promise<void> {
  for await (const { Contents = [] } of paginateListObjectsV2({ client }, { Bucket, Prefix })) {
    await Promise.all(
      Contents.map(({ Key }) => client.send(new DeleteObjectCommand({ Bucket, Key }))),
    );
  }
}

const state = generate(leafSpecs('adam', size === undefined ? undefined : Number(size)));
const Body = await storedBytesOf(state);
const object = { Bucket, Key: `${Prefix}upload` };
const AT_ONCE = 16;

/** The SDK has no parallel download of its own. This one takes ranges of 8 MiB, as the AWS CLI does. */
async function download(): Promise<void> {
  const rangeBytes = 8 * 2 ** 20;
  let next = 0;
  const fetchRanges = async (): Promise<void> => {
    while (next < Body.length) {
      let at = next;
      next += rangeBytes;
      const Range = `bytes=${at}-${next - 1}`;
      const found = await client.send(new GetObjectCommand({ ...object, Range }));
      for await (const piece of found.Body as AsyncIterable<Buffer>) at += piece.copy(Body, at);
    }
  };
  await Promise.all(Array.from({ length: AT_ONCE }, fetchRanges));
}

async function costOf(work: () => Promise<unknown>): Promise<{ wallMs: number; cpuMs: number }> {
  const [cpuMs, [wallMs]] = await processorTimed(() => timed(work));
  return { wallMs, cpuMs };
}

const into = copyOf(state);
const contenders = {
  'SDK upload': () =>
    costOf(() => new Upload({ client, params: { ...object, Body }, queueSize: AT_ONCE }).done()),
  'SDK download': () => costOf(download),
  save() {
    perturb(state);
    return costOf(() => save(`${url}/checkpoint`, state, { warnAfterMs: false }));
  },
  // The restore ends a round, and leaves the prefix empty for the next.
  restore: () =>
    checkRestoreInto('tensorkeep', state, into, () =>
      costOf(() => restore(`${url}/checkpoint`, { into })),
    ).finally(removeAll),
};
const measurements = Object.entries(contenders).map(([name, round]) => ({ name, round }));
const results = await showingProgress('adam', () =>
  measureInTurns(measurements, Number(runs)),
).finally(removeAll);
const speed = (ms: number): string => `${formatBytes((1000 * Body.length) / ms)}/s`;

console.log(`adam, ${formatBytes(Body.length)} stored; medians of ${runs} runs after the first`);
for (const [i, { name, first, median: later }] of results.entries()) {
  const cost = `${((1e6 * later.cpuMs) / Body.length).toFixed(2)} processor seconds for each GB`;
  const gain =
    i < 2 ? '' : `, ${ratio(results[i - 2].median.cpuMs, later.cpuMs)} as fast as the SDK in those`;
  console.log(`${name}: ${speed(later.wallMs)} (first ${speed(first.wallMs)}); ${cost}${gain}`);
}

async function measureFromAfar({ hostname: host, port }: URL): Promise<void> {
  const link: SlowLink = { host, port: Number(port || 80), delayMs: 30, bytesPerSecond: 20e6 };
  const worker = new Worker(new URL('slow-link.js', import.meta.url), { workerData: link });
  const endpoint = `http://127.0.0.1:${(await once(worker, 'message'))[0]}`;
  console.log(
    `with ${link.delayMs} ms of delay and ${formatBytes(link.bytesPerSecond)}/s for each connection:`,
  );
  try {
    for (const maxConnections of [4, 8, 16, 32, 64]) {
      configureS3({ endpoint, maxConnections });
      const rates: string[] = [];
      for (const name of ['save', 'restore'] as const)
        rates.push(`${name} ${speed((await contenders[name]()).wallMs)}`);
      console.log(`${maxConnections} connections: ${rates.join(', ')}`);
    }
    configureS3({ endpoint });
    await using manager = await CheckpointManager.open(`${url}/run`);
    const stepMs: number[] = [];
    for (let step = 0; step < 5; step++) {
      const small = new Float32Array(1000).fill(step);
      stepMs.push((await timed(async () => manager.save(step, small)))[0]);
    }
    const ms = median(stepMs);
    console.log(`a small step: ${milliseconds(ms)}, ${ratio(ms, link.delayMs)} the delay`);
  } finally {
    await removeAll();
    await worker.terminate();
  }
}

const endpoint = AWS_ENDPOINT_URL_S3 || AWS_ENDPOINT_URL;
if (endpoint?.startsWith('http://')) await measureFromAfar(new URL(endpoint));
