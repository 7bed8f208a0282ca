// The program that `tensorkeep bench` starts.
import { appendFileSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { cpus } from 'node:os';
import { basename, join } from 'node:path';
import { type Command, Option } from 'commander';
import { CheckpointError } from '../lib/base/error.js';
import { formatBytes, printable, redactLocation } from '../lib/base/text.js';
import {
  benchSummary,
  budgetOption,
  parseCount,
  parseSize,
  subcommand,
} from '../lib/cli/arguments.js';
import { runProgram } from '../lib/cli/program.js';
import { plural } from '../lib/cli/terminal.js';
import { configure } from '../lib/engine/configure.js';
import { engine } from '../lib/engine/engine.js';
import { type CheckpointInfo, inspect } from '../lib/index.js';
import { resolveLocalPath } from '../lib/storage/local-path.js';
import { drawChart } from './chart.js';
import { type PeerName, peerNames } from './contender.js';
import { explanations } from './help.js';
import { dropFromPageCache } from './machine.js';
import { shardedContender } from './node-contenders.js';
import { checkOutside, loadCheckpoint } from './own-checkpoint.js';
import { hostPeers } from './peer-contenders.js';
import { note, showingProgress } from './progress.js';
import { checkInstalled } from './python.js';
import { formatMarkdown, formatWorkload, type WorkloadResult } from './report.js';
import { type RunOptions, runWorkload } from './run.js';
import { scenarios } from './scenarios.js';
import {
  bytesOf,
  generate,
  isWorkloadName,
  largestSize,
  leafSpecs,
  perturb,
  type Workload,
  workloadNames,
} from './workloads.js';

interface BenchFlags {
  readonly size?: number;
  readonly dir: string;
  readonly threads?: number;
  readonly budget?: number;
  readonly runs: number;
  readonly peers?: true | PeerName[];
  readonly baselines: boolean;
  readonly svg?: string;
  readonly markdown?: true;
  readonly json?: true;
}

function benchCommand(): Command {
  return subcommand('bench', benchSummary, [
    'adam --size 500MB --dir /mnt/checkpoints',
    'runs/a/latest model.safetensors',
    'kinds codec',
  ])
    .name('tensorkeep bench')
    .argument('[cases...]', 'names from below, or checkpoints (default: adam, bf16, one and many)')
    .option(
      '--size <bytes>',
      'scale each case to this size, such as 200MB; of a checkpoint, take only as much',
      parseSize,
    )
    .option('--dir <path>', 'a directory on the disk to measure', '.')
    .option('--threads <count>', "the engine's threads", parseCount)
    .addOption(budgetOption())
    .option('--runs <count>', 'rounds to take the median of, after a first one', parseCount, 5)
    .addOption(
      new Option('--peers [names...]', 'also time Python peers; see bench/peers/setup').choices(
        peerNames,
      ),
    )
    .option('--no-baselines', 'leave out v8.serialize and safetensors in JS')
    .addOption(new Option('--markdown', 'print the result as Markdown').conflicts('json'))
    .option('--svg <file>', 'draw the workloads as a chart')
    .addHelpText('after', explanations)
    .action(bench);
}

const invalid = (message: string): CheckpointError =>
  new CheckpointError('INVALID_ARGUMENT', message);

const peersOf = ({ peers = [] }: BenchFlags): readonly PeerName[] =>
  peers === true ? peerNames : peers;

/** Describes an argument that names no case. A bare word that names no file either is a misspelt case. */
async function inspectCase(source: string): Promise<CheckpointInfo> {
  try {
    return await inspect(source);
  } catch (error) {
    if ((error as CheckpointError).code !== 'NOT_FOUND' || !/^\w+$/.test(source)) throw error;
    const names = [...workloadNames, ...Object.keys(scenarios)].join(', ');
    throw invalid(`'${source}' is neither a checkpoint nor a case. The cases are ${names}`);
  }
}

/** Fails now for what would otherwise fail after minutes, or would write into a user's checkpoint. */
async function checkRequest(workloads: readonly string[], flags: BenchFlags): Promise<void> {
  if ((flags.size ?? 0) > largestSize())
    throw invalid(`--size can be at most ${formatBytes(largestSize())}, an eighth of memory`);
  for (const source of workloads.filter((name) => !isWorkloadName(name))) {
    const info = await inspectCase(source);
    checkOutside(info, '--dir', resolveLocalPath(flags.dir));
    if (flags.svg !== undefined) checkOutside(info, '--svg', flags.svg);
  }
  if (workloads.length > 0)
    for (const peer of peersOf(flags)) checkInstalled(hostPeers[peer].environment);
  if (flags.svg === undefined) return;
  if (workloads.length === 0) throw invalid('--svg draws workloads; add one, such as adam');
  appendFileSync(flags.svg, '');
}

function scratchDirectory(parent: string): string {
  mkdirSync(parent, { recursive: true });
  const directory = mkdtempSync(join(parent, 'tensorkeep-bench-'));
  process.on('exit', () => rmSync(directory, { recursive: true, force: true, maxRetries: 5 }));
  return directory;
}

async function workloadOf(name: string, size: number | undefined): Promise<Workload> {
  if (!isWorkloadName(name)) return loadCheckpoint(name, size ?? largestSize());
  const state = generate(leafSpecs(name, size));
  return { state, change: perturb, contenders: name === 'adam' ? [shardedContender(state)] : [] };
}

async function timeWorkload(
  name: string,
  options: RunOptions & { size?: number },
): Promise<WorkloadResult> {
  const workload = await workloadOf(name, options.size);
  return {
    workload: redactLocation(name),
    bytes: bytesOf(workload.state),
    leaves: Object.keys(workload.state).length,
    contenders: await runWorkload(workload, options),
  };
}

async function bench(chosen: string[], flags: BenchFlags): Promise<void> {
  const cases = [...new Set(chosen.length > 0 ? chosen : workloadNames)];
  const scenarioNames = cases.filter((name) => Object.hasOwn(scenarios, name));
  const workloadCases = cases.filter((name) => !scenarioNames.includes(name));
  // The engine keeps its memory through the peers' turns, as they keep theirs.
  configure({ threads: flags.threads, memoryBudget: flags.budget, idleTimeoutMs: 3_600_000 });
  await checkRequest(workloadCases, flags);
  const dir = resolveLocalPath(flags.dir);
  const options = { ...flags, directory: scratchDirectory(dir), peers: peersOf(flags) };
  if (!(await dropFromPageCache(options.directory)))
    note('this system cannot drop its page cache, so restores are not cold');

  const { threads, memoryBudget } = engine().status().settings;
  const { runs } = flags;
  const setup = { cpu: cpus()[0]?.model, node: process.version, threads, memoryBudget, dir, runs };
  const caption = `Medians of ${plural(runs, 'round')}, with ${plural(threads, 'thread')} on ${setup.cpu} and Node ${setup.node}.`;
  const print = flags.json ? () => {} : console.log;
  print(caption);
  if (!flags.markdown)
    print(
      `Saving to ${printable(dir)} with a budget of ${formatBytes(memoryBudget)}. --help explains the rows and columns.`,
    );

  let begun = 0;
  const runCase = <T>(name: string, work: () => Promise<T>): Promise<T> =>
    showingProgress(`[${++begun}/${cases.length}] ${basename(redactLocation(name))}`, work);

  const workloads: WorkloadResult[] = [];
  for (const name of workloadCases) {
    const result = await runCase(name, () => timeWorkload(name, options));
    workloads.push(result);
    if (!flags.markdown) print(`\n${formatWorkload(result)}`);
  }
  if (flags.markdown && workloads.length > 0) print(`\n${formatMarkdown(workloads)}`);
  if (flags.svg !== undefined)
    writeFileSync(flags.svg, drawChart(workloads, `Shorter is better; all is synced. ${caption}`));

  const others: Record<string, object> = {};
  for (const name of scenarioNames) {
    const directory = join(options.directory, name);
    mkdirSync(directory);
    const { figures, summary } = await runCase(name, () =>
      scenarios[name].run({ ...options, directory }),
    );
    rmSync(directory, { recursive: true });
    others[name] = figures;
    print(flags.markdown ? `\n\`\`\`\n${name}: ${summary}\n\`\`\`` : `\n${name}: ${summary}`);
  }
  if (flags.json) console.log(JSON.stringify({ ...setup, workloads, ...others }, null, 2));
}

await runProgram(benchCommand());
