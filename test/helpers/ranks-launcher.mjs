// Runs `warpstep run`, and other programs that start ranks, as a user would.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { PATIENCE_MS } from './patience.mjs';
import { cleanEnvironment, withinPatience } from './ranks-process.mjs';

const packageRoot = dirname(createRequire(import.meta.url).resolve('warpstep/package.json'));

export const LAUNCHER = [process.execPath, join(packageRoot, 'dist/cli/main.js'), 'run'];
export const EXAMPLE = fileURLToPath(new URL('../../examples/fashion-mnist/train.mjs', import.meta.url));

export class Program {
  stdout = '';
  stderr = '';
  #closed;

  /** It leads a process group, as a shell's foreground job does. */
  constructor(t, [file, ...args], env = {}) {
    this.child = spawn(file, args.map(String), { env: { ...cleanEnvironment(), ...env }, detached: true });
    for (const name of ['stdout', 'stderr'])
      this.child[name].setEncoding('utf8').on('data', (text) => (this[name] += text));
    this.#closed = once(this.child, 'close');
    t.teardown(() => this.child.kill('SIGKILL'));
  }

  get output() {
    return this.stdout + this.stderr;
  }

  /** Resolves to the matches of a global `pattern` in stdout, once there are `count` of them. */
  async printed(pattern, count = 1) {
    const matches = () => [...this.stdout.matchAll(pattern)];
    await until(() => matches().length >= count || this.child.stdout.closed);
    if (matches().length < count) throw new Error(`expected ${count} of ${pattern} in:\n${this.output}`);
    return matches();
  }

  /** Resolves to the exit code, or the name of the signal. */
  async exited() {
    const [code, signal] = await withinPatience(this.#closed, () => `an exit, after:\n${this.output}`);
    return signal ?? code;
  }

  async assertExit(t, expected) {
    t.is(await this.exited(), expected, this.output.slice(-4000));
    return this;
  }

  /** The lines of stdout that hold a JSON object, parsed, by their `rank`. */
  reports() {
    return (this.stdout.match(/\{.*\}/g) ?? []).map((text) => JSON.parse(text)).sort((a, b) => a.rank - b.rank);
  }
}

export const launch = (t, args, env) => new Program(t, [...LAUNCHER, ...args], env);

/** Starts ranks on the device. */
export function launchOn(t, device, ranks, args) {
  const sharing = device === 'cpu' ? [] : ['--share-gpu'];
  const options = ['--nproc', ranks, ...sharing, '--timeout-ms', PATIENCE_MS / 2];
  return launch(t, [...options, ...args], { WARPSTEP_DEVICE: device });
}

/** Resolves to whether the condition came true in time. */
export async function until(condition) {
  const deadline = performance.now() + PATIENCE_MS;
  while (!condition() && performance.now() < deadline) await sleep(10);
  return condition();
}

/** A zombie has ended too: only its parent has yet to notice. */
export function isRunning(pid) {
  try {
    return !/\) [ZX] /.test(readFileSync(`/proc/${pid}/stat`, 'utf8'));
  } catch {
    return false;
  }
}
