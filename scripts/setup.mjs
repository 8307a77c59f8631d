// Brings a checkout up to date: dependencies, dist/, the programs that use it, and the addon. With --js-only, dist/ alone.
// With --libraries, a machine with a GPU also gets the libraries that the examples need.
import { spawnSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { cli, fail, root, run } from './commands.mjs';

const tsc = join(root, 'node_modules', 'typescript', 'bin', 'tsc');

/**
 * @param {string} path
 * @returns {Record<string, { version: string, optional?: boolean }>}
 */
function lockedPackages(path) {
  return existsSync(path) ? JSON.parse(readFileSync(path, 'utf8')).packages : {};
}

function dependenciesAreCurrent() {
  const installed = lockedPackages(join(root, 'node_modules', '.package-lock.json'));
  return Object.entries(lockedPackages(join(root, 'package-lock.json'))).every(
    ([path, { version, optional }]) => path === '' || optional || installed[path]?.version === version,
  );
}

/** @param {string[]} projects */
function compileTypeScript(...projects) {
  if (!existsSync(tsc)) fail('TypeScript is not installed; run `npm install --include=dev`');
  run(process.execPath, [tsc, '--build', ...projects]);
}

const { values } = parseArgs({ options: { 'js-only': { type: 'boolean' }, libraries: { type: 'boolean' } } });
// A GPU host often gets a copy that was built elsewhere, without the compilers or a network to fetch them from.
const builtElsewhere = existsSync(cli) && existsSync(join(root, 'node_modules')) && !existsSync(tsc);

if (builtElsewhere) {
  console.error('warpstep: TypeScript is not installed, so using dist/ and the addon as they are');
} else if (values['js-only']) {
  compileTypeScript('tsconfig.json');
} else {
  if (!dependenciesAreCurrent()) {
    const quietly = ['--no-audit', '--no-fund', '--loglevel=error'];
    run('npm', ['install', '--include=dev', '--ignore-scripts', '--no-save', ...quietly]);
  }
  compileTypeScript('tsconfig.json', 'tsconfig.programs.json');
  // Either variable tells node-gyp-build to load some other addon than the one in build/.
  if (!process.env.PREBUILDS_ONLY && !process.env.WARPSTEP_PREBUILD) run(process.execPath, [cli, 'build']);
  // If this fails the example still starts: it may run on the CPU, and an op names the library that it lacks.
  if (values.libraries && process.env.WARPSTEP_DEVICE !== 'cpu')
    spawnSync(process.execPath, [cli, 'setup', '--quiet', 'cuBLAS', 'cuDNN'], { stdio: ['ignore', 2, 2] });
}
