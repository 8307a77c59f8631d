// Installs into a hidden folder of the cache, which the loader ignores until it is whole and has been renamed.
import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { mkdirSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { partialPathFor, removeAbandoned } from '../../checkpoint/partial.js';
import type { NvidiaLibrary } from '../libraries.js';
import type { CudaVersion, Manager } from './managers.js';

const STOP_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const;

/** Resolves only if the manager succeeds. On a signal it rejects too, but not before the manager has stopped writing. */
async function runManager(
  { name, command: [program, ...start] }: Manager,
  args: string[],
  folder: string,
): Promise<void> {
  const env = { ...process.env, TMPDIR: folder, CONDA_REGISTER_ENVS: 'false' };
  const interruption = new AbortController();
  const interrupt = () => {
    interruption.abort();
    child.kill();
  };
  for (const signal of STOP_SIGNALS) process.on(signal, interrupt);
  const child = spawn(program, [...start, ...args], { cwd: folder, env, stdio: ['ignore', 'inherit', 'inherit'] });
  const [status] = (await once(child, 'exit')) as [number | null];
  if (interruption.signal.aborted) throw new Error('setup was interrupted, and has installed nothing');
  if (status !== 0) throw new Error(`${name} failed, and nothing was installed; the cause is above`);
}

/** Resolves to the new folders. */
export async function install(
  manager: Manager,
  libraries: readonly NvidiaLibrary[],
  cuda: CudaVersion,
  cache: string,
): Promise<string[]> {
  const anyInstall = join(cache, 'install');
  await removeAbandoned(anyInstall);
  const workshop = partialPathFor(anyInstall);
  mkdirSync(workshop, { recursive: true });
  try {
    const names: string[] = [];
    for (const packages of manager.packages(libraries, cuda)) {
      const name = `cuda${cuda.major}-${manager.name}-${randomBytes(4).toString('hex')}`;
      await runManager(manager, [...manager.installInto(join(workshop, name)), ...packages], workshop);
      names.push(name);
    }
    for (const name of names) renameSync(join(workshop, name), join(cache, name));
    return names.map((name) => join(cache, name));
  } finally {
    rmSync(workshop, { recursive: true, force: true, maxRetries: 5 });
  }
}
