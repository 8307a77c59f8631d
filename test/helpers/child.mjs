// Runs a script from test/fixtures in a process of its own, for whatever could crash, hang or end the process.
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { PATIENCE_MS } from './patience.mjs';

/** Resolves to { code, signal, stdout, stderr } however the process ends; one that hangs is killed. */
export function runFixture(name, args = [], { env = {}, nodeOptions = [] } = {}) {
  const script = fileURLToPath(new URL(`../fixtures/${name}`, import.meta.url));
  const options = { env: { ...process.env, ...env }, timeout: PATIENCE_MS, killSignal: 'SIGKILL' };
  return new Promise((resolve) => {
    const child = execFile(
      process.execPath,
      [...nodeOptions, script, ...args.map(String)],
      options,
      (_, stdout, stderr) => resolve({ code: child.exitCode, signal: child.signalCode, stdout, stderr }),
    );
  });
}

/** Asserts that the fixture exits with code 0 and an empty stderr, and resolves to the JSON on its last line. */
export async function fixtureResult(t, name, args, options) {
  const { code, signal, stdout, stderr } = await runFixture(name, args, options);
  t.deepEqual({ code, signal, stderr }, { code: 0, signal: null, stderr: '' }, stdout.slice(-2000));
  return JSON.parse(stdout.trim().split('\n').at(-1));
}
