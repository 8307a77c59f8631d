// A family is a rank and whatever it has started: the POSIX process group that the rank leads, named by its pid.
import { readdirSync, readlinkSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { isPartialFile } from '../../checkpoint/partial.js';

const POLL_MS = 20;

/** Returns whether the family has any member left. */
export function signalFamily(leader: number, signal: NodeJS.Signals | 0): boolean {
  try {
    return process.kill(-leader, signal);
  } catch {
    return false;
  }
}

export function askToStop(leader: number, signal: NodeJS.Signals = 'SIGTERM'): void {
  signalFamily(leader, signal);
  // A suspended process acts on no other signal until it is continued.
  signalFamily(leader, 'SIGCONT');
}

export async function stopFamily(leader: number, graceMs: number): Promise<void> {
  askToStop(leader);
  const deadline = performance.now() + graceMs;
  while (signalFamily(leader, 0)) {
    if (performance.now() >= deadline) {
      signalFamily(leader, 'SIGKILL');
      return;
    }
    await sleep(POLL_MS);
  }
}

/** Whether the rank has a checkpoint open for writing. */
export function isSaving(leader: number): boolean {
  const folder = `/proc/${leader}/fd`;
  try {
    return readdirSync(folder).some((descriptor) => isPartialFile(readlinkSync(`${folder}/${descriptor}`)));
  } catch {
    // A file or the process has just gone; the caller asks again.
    return false;
  }
}
