// Temporary projects outside the checkout, and copies of the checkout to install into them.
import { execFile } from 'node:child_process';
import { cpSync, existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { promisify } from 'node:util';
import test from 'ava';

export const root = join(import.meta.dirname, '..', '..');

const scratch = mkdtempSync(join(tmpdir(), 'warpstep-package-'));
test.after.always(() => rmSync(scratch, { recursive: true }));

// A user's shell has neither the checkout's tools on its PATH nor the choice of another addon.
const cmakeLog = join(scratch, 'cmake.log');
const userPath = process.env.PATH.split(delimiter).filter((folder) => !folder.includes('node_modules/.bin'));
const env = {
  ...process.env,
  PATH: [scratch, ...userPath].join(delimiter),
  PREBUILDS_ONLY: undefined,
  WARPSTEP_PREBUILD: undefined,
  // What is compiled here is the CPU back end alone, which takes a fraction of the time.
  WARPSTEP_CUDA: 'OFF',
  WARPSTEP_DEVICE: process.env.WARPSTEP_DEVICE ?? 'cpu',
  CMAKE_LOG: cmakeLog,
  REAL_PATH: userPath.join(delimiter),
  npm_config_prefer_offline: 'true',
};

writeFileSync(cmakeLog, '');
writeFileSync(join(scratch, 'cmake'), '#!/bin/sh\necho "$1" >>"$CMAKE_LOG"\nPATH=$REAL_PATH exec cmake "$@"\n', {
  mode: 0o755,
});

/** How often anything run from here has called `cmake --build`. */
export const countBuilds = () => readFileSync(cmakeLog, 'utf8').match(/^--build$/gm)?.length ?? 0;

/** Resolves to stdout. A failure has `code`, `stdout` and `stderr`. */
export async function run(cwd, program, ...args) {
  return (await promisify(execFile)(program, args, { cwd, env, maxBuffer: Infinity })).stdout;
}

/** The checkout as git would hand it to someone else, with uncommitted work included. */
export async function copyCheckout() {
  const copy = mkdtempSync(join(scratch, 'checkout-'));
  const listing = await run(root, 'git', 'ls-files', '-z', '--cached', '--others', '--exclude-standard');
  for (const file of listing.split('\0')) {
    if (file && existsSync(join(root, file))) cpSync(join(root, file), join(copy, file));
  }
  return copy;
}

/** A project with the files of consumer/, after `npm install` with these arguments. */
export async function installProject(name, ...args) {
  const project = join(scratch, name);
  mkdirSync(project);
  cpSync(join(import.meta.dirname, 'consumer'), project, { recursive: true });
  writeFileSync(join(project, 'package.json'), JSON.stringify({ name, private: true }));
  await run(project, 'npm', 'install', '--no-audit', '--no-fund', ...args);
  return project;
}

export async function assertTrains(t, project) {
  const { before, after, networkLosses, sameModule } = JSON.parse(await run(project, process.execPath, 'train.mjs'));
  // Two equal logits give the label the probability 1/2.
  t.true(Math.abs(before - 0.25 * 0.5 ** 2 * Math.LN2) < 1e-6, `the first loss is ${before}`);
  t.true(after < before);
  t.true(networkLosses.at(-1) < networkLosses[0] / 4, String(networkLosses));
  t.true(sameModule);
}
