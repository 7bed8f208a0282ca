// Gets the addon to where lib/engine/load.ts looks for it. package.json's scripts run this:
//
//   build     compiles the addon in a checkout
//   prepare   also compiles the TypeScript, and lays out all that a tarball carries
//   units     writes the translation units into a directory, and prints their paths
//   install   in an installed package, compiles the addon unless there is one that loads
import { spawnSync } from 'node:child_process';
import {
  cpSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  writeFileSync,
} from 'node:fs';
import { fileURLToPath } from 'node:url';

process.chdir(fileURLToPath(new URL('..', import.meta.url)));

/**
 * What the build needs of other packages. It travels in the tarball, so that users need not install
 * zstd-napi, whose own install script wants a download or a compiler.
 */
const vendored = {
  'zstd-napi': ['deps/zstd', 'deps/zstd.gyp', 'build_flags.gypi', 'LICENSE', 'NOTICE'],
  'node-addon-api': ['napi.h', 'napi-inl.h', 'LICENSE.md'],
};

const remove = (path) => rmSync(path, { recursive: true, force: true });

function run(command, ...args) {
  const { status, error } = spawnSync(command, args, { stdio: 'inherit' });
  if (error) console.error(`Cannot run ${command}: ${error.message}`);
  return status === 0;
}

/**
 * Each directory of native/ is compiled as one unit, in a third of the time that its files take one
 * by one. Clang's analyzer looks into included sources only if the unit has this name.
 */
function units(directory) {
  mkdirSync(directory, { recursive: true });
  for (const part of readdirSync('native').sort()) {
    const sources = readdirSync(`native/${part}`, { recursive: true }).filter((name) =>
      name.endsWith('.cc'),
    );
    if (sources.length === 0) continue;
    const text = sources
      .sort()
      .map((name) => `#include "${part}/${name}"  // NOLINT\n`)
      .join('');
    const path = `${directory}/UnifiedSource-${part}.cc`;
    if (!existsSync(path) || readFileSync(path, 'utf8') !== text) writeFileSync(path, text);
    console.log(path);
  }
}

function compile() {
  if (run('node-gyp', 'configure', 'build', '--jobs', 'max', '--loglevel', 'warn')) return;
  console.error(
    "\nCannot compile tensorkeep's native addon. That takes a C++20 compiler, make and Python 3:\n" +
      '  Debian, Ubuntu   apt-get install g++ make python3\n' +
      '  macOS            xcode-select --install\n' +
      "Without a network, also tell node-gyp where Node's headers are: npm_config_nodedir=/usr",
  );
  process.exit(1);
}

function build() {
  for (const [name, files] of Object.entries(vendored)) {
    const [from, to] = [`node_modules/${name}`, `vendor/${name}`];
    const { version } = JSON.parse(readFileSync(`${from}/package.json`, 'utf8'));
    // A fresh copy would make everything compile again.
    if (existsSync(`${to}/VERSION`) && readFileSync(`${to}/VERSION`, 'utf8') === version) continue;
    remove(to);
    for (const file of files) cpSync(`${from}/${file}`, `${to}/${file}`, { recursive: true });
    writeFileSync(`${to}/VERSION`, version);
  }
  compile();
}

function prepare() {
  build();
  remove('dist');
  if (!run('tsc')) process.exit(1);
  remove('prebuilds');
  cpSync(
    'build/Release/tensorkeep.node',
    `prebuilds/${process.platform}-${process.arch}/tensorkeep.node`,
  );
}

/** In a process of its own, since a binary for another system can crash the one that loads it. */
function addonLoads() {
  const probe = "(await import('./dist/lib/engine/load.js')).loadAddon()";
  const env = { ...process.env, TENSORKEEP_ADDON: '' };
  return (
    spawnSync(process.execPath, ['--input-type=module', '--eval', probe], { env }).status === 0
  );
}

function install() {
  if (existsSync('lib')) return; // A checkout, where `prepare` comes next.
  // What an earlier install compiled may have come along from another machine.
  if (existsSync('build') && !addonLoads()) remove('build');
  const fromSource = ['true', 'tensorkeep'].includes(process.env.npm_config_build_from_source);
  if (fromSource || !addonLoads()) compile();
}

({ build, prepare, units, install })[process.argv[2]](process.argv[3]);
