// What the maintenance scripts share. They may run before `npm install`, so they import only from Node.
import { spawnSync } from 'node:child_process';
import { join } from 'node:path';

export const root = join(import.meta.dirname, '..');
export const cli = join(root, 'dist', 'cli', 'main.js');

/**
 * @param {string} message
 * @returns {never}
 */
export function fail(message) {
  console.error(`warpstep: ${message}`);
  process.exit(1);
}

/**
 * Runs a program in the package's root, and exits if it fails. Its output goes to stderr, which leaves stdout to
 * whatever is being set up.
 * @param {string} program
 * @param {string[]} args
 * @param {Record<string, string>} [env] added to the environment
 */
export function run(program, args, env) {
  const { status, error } = spawnSync(program, args, {
    cwd: root,
    stdio: ['ignore', process.stderr, process.stderr],
    env: { ...process.env, ...env },
  });
  if (error) fail(`could not run ${program}: ${error.message}`);
  if (status !== 0) process.exit(status ?? 1);
}
