// Starts the ranks and sees every one of them out.
import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { constants } from 'node:os';
import { join } from 'node:path';
import type { Readable, Writable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { messageOf } from '../../runtime/errors.js';
import { askToStop, isSaving, signalFamily, stopFamily } from './families.js';
import { copyLabelled } from './labels.js';
import { LONGEST_TIMER_MS, OP } from './options.js';

const STOP_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT'] as const;
const USER_SIGNALS = ['SIGUSR1', 'SIGUSR2'] as const;
// Under npm or npx one Ctrl-C arrives twice: from the terminal, and passed on by npm.
const ECHO_MS = 500;
// For what a rank left running when it ended.
const LEFTOVER_GRACE_MS = 2000;
const QUIET_MS = 5000;
const POLL_MS = 50;
const DRAIN = { turns: 100, pauseMs: 20 };

const ignore = () => undefined;

/**
 * A daemon that left its rank's process group can hold the output open for ever. The wait is counted in turns of the
 * event loop, so that time spent blocked on a paused terminal loses no output.
 */
async function drain(streams: Readable[]): Promise<void> {
  for (let turn = 0; turn < DRAIN.turns && !streams.every(({ closed }) => closed); turn++) await sleep(DRAIN.pauseMs);
  for (const stream of streams) stream.destroy();
}

class Job {
  exitCode = 0;
  readonly #running = new Map<ChildProcess, { rank: number; pid: number }>();
  readonly #lastSeen = new Map<NodeJS.Signals, number>();
  #deadline: NodeJS.Timeout | undefined;

  constructor(
    readonly graceMs: number,
    readonly guardian: Writable,
  ) {}

  /** Resolves when the rank, and all that it started, has ended. */
  async run(rank: number, command: string[], env: NodeJS.ProcessEnv): Promise<void> {
    try {
      // Detached, a rank hears Ctrl-C from the launcher alone, and leads a process group that can be stopped whole.
      const child = spawn(process.execPath, command, { env, detached: true, stdio: ['ignore', 'pipe', 'pipe'] });
      if (child.pid === undefined) await once(child, 'spawn');
      else await this.#watch(rank, child.pid, child);
    } catch (error) {
      // Once the other ranks have started, so that they are stopped too.
      await sleep(0);
      this.#fail(1, `rank ${rank} did not start: ${messageOf(error)}`);
    }
  }

  async #watch(rank: number, pid: number, child: ChildProcess & { stdout: Readable; stderr: Readable }): Promise<void> {
    this.guardian.write(`+${pid}\n`);
    this.#running.set(child, { rank, pid });
    const label = `[rank ${rank}] `;
    const output = Promise.all([
      copyLabelled(child.stdout, label, process.stdout),
      copyLabelled(child.stderr, label, process.stderr),
    ]);

    const [code, signal] = (await once(child, 'exit')) as [number, NodeJS.Signals | null];
    this.#running.delete(child);
    if (signal) this.#fail(128 + constants.signals[signal], `rank ${rank} was ended by ${signal}`);
    else if (code !== 0) this.#fail(code, `rank ${rank} exited with code ${code}`);

    await stopFamily(pid, Math.min(this.graceMs, LEFTOVER_GRACE_MS));
    this.guardian.write(`-${pid}\n`);
    await drain([child.stdout, child.stderr]);
    await output;
  }

  #fail(code: number, what: string): void {
    this.exitCode ||= code;
    // Ranks that were already asked to stop may be saving, and another signal could cut that short.
    const stopsOthers = !this.#deadline && this.#running.size > 0;
    console.error(`${OP}: ${what}${stopsOthers ? '; stopping the others' : ''}`);
    if (!stopsOthers) return;
    const quietMs = Math.min(QUIET_MS, this.graceMs);
    this.#killAfter(quietMs + this.graceMs);
    for (const [child, { pid }] of this.#running) void this.#stopOnceQuiet(child, pid, quietMs);
  }

  /** A survivor hears of the failure from its group, and SIGTERM would end it before it could save and exit. */
  async #stopOnceQuiet(child: ChildProcess, pid: number, quietMs: number): Promise<void> {
    let quietSince = performance.now();
    while (this.#running.has(child) && performance.now() - quietSince < quietMs) {
      await sleep(POLL_MS);
      if (isSaving(pid)) quietSince = performance.now();
    }
    if (this.#running.has(child)) askToStop(pid);
  }

  #stop(signal: NodeJS.Signals): void {
    for (const { pid } of this.#running.values()) askToStop(pid, signal);
    this.#killAfter(this.graceMs);
  }

  #killAfter(delayMs: number): void {
    this.#deadline ??= setTimeout(
      () => {
        for (const { rank, pid } of this.#running.values()) {
          console.error(`${OP}: rank ${rank} did not stop within ${this.graceMs} ms (--grace-ms); killing it`);
          signalFamily(pid, 'SIGKILL');
        }
      },
      Math.min(delayMs, LONGEST_TIMER_MS),
    ).unref();
  }

  readonly forward = (signal: NodeJS.Signals): void => {
    const now = performance.now();
    if (now - (this.#lastSeen.get(signal) ?? -Infinity) < ECHO_MS) return;
    this.#lastSeen.set(signal, now);
    if (STOP_SIGNALS.some((stop) => stop === signal)) this.#stop(signal);
    else for (const child of this.#running.keys()) child.kill(signal);
  };
}

/** Resolves to 0, or to the exit code of the first rank that failed (128 plus the number of a signal that ended it). */
export async function supervise(
  command: string[],
  environments: Map<number, NodeJS.ProcessEnv>,
  graceMs: number,
): Promise<number> {
  const guardian = spawn(process.execPath, [join(__dirname, 'guardian.js'), String(graceMs)], {
    env: { ...process.env, NODE_OPTIONS: undefined, WARPSTEP_TOKEN: undefined },
    detached: true,
    stdio: ['pipe', 'ignore', 'ignore'],
  });
  await once(guardian, 'spawn');
  const guardianEnded = once(guardian, 'exit');
  // Training goes on when a reader of the output goes away.
  for (const stream of [guardian.stdin, process.stdout, process.stderr]) stream.on('error', ignore);

  const job = new Job(graceMs, guardian.stdin);
  const signals = [...STOP_SIGNALS, ...USER_SIGNALS];
  for (const signal of signals) process.on(signal, job.forward);
  await Promise.all(Array.from(environments, ([rank, env]) => job.run(rank, command, env)));
  guardian.stdin.end();
  await guardianEnded;
  for (const signal of signals) process.off(signal, job.forward);
  return job.exitCode;
}
