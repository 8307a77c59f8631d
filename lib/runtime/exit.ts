// Reports the late errors that are left when a script ends, since its results were wrong and nothing has said so.
import { writeSync } from 'node:fs';
import { isMainThread } from 'node:worker_threads';
import { native } from './addon.js';
import type { Place } from './device.js';
import { WarpstepError } from './errors.js';

// A collective that is stuck ends with its group's own timeout.
const UNTIL_DONE_MS = 2 ** 31 - 1;
// process.exit() and a crash give up on queued work. What is nearly done still ends, since other ranks may need it.
const BRIEFLY_MS = 1000;
const STDERR = 2;

/** The devices on which this thread has made a stream. */
export const placesInUse = new Set<Place>();
let ranToItsEnd = false;

function untakenErrors(patienceMs: number): WarpstepError[] {
  return [...placesInUse].flatMap((place) => {
    try {
      native.throwLateErrors(place.index, patienceMs);
      return [];
    } catch (error) {
      const { code, message } = error as WarpstepError;
      return new WarpstepError(code, `work on ${place.name} failed, and no read or synchronize followed: ${message}`);
    }
  });
}

function reportUntaken(status: number): void {
  const failing = Number(process.exitCode ?? status) !== 0;
  const errors = untakenErrors(ranToItsEnd && !failing ? UNTIL_DONE_MS : BRIEFLY_MS);
  if (errors.length === 0) return;
  if (!failing) process.exitCode = 1;
  // A worker's exit status is seldom looked at, while its uncaught error reaches the thread that started it.
  const thrown = isMainThread || failing || !ranToItsEnd ? undefined : errors.shift();
  for (const { code, message } of errors) writeSync(STDERR, `warpstep: ${code}: ${message}\n`);
  if (thrown) throw thrown;
}

export function noteInUse(place: Place): void {
  if (placesInUse.size === 0) {
    process.on('beforeExit', () => (ranToItsEnd = true));
    process.on('exit', reportUntaken);
  }
  placesInUse.add(place);
}
