// Work that keeps a stream busy, and measures of memory.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import * as ws from 'warpstep';

export const BUSY_ROUNDS = 100;

/**
 * Queues some tens of milliseconds of work on the current stream. Returns a one-element view that holds BUSY_ROUNDS once
 * the work is done and less until then, so whatever runs out of order sees a wrong number.
 */
export function keepBusy(device, { scale = 1 } = {}) {
  return ws.scope(() => {
    const counters = ws.zeros([scale * (device === 'cpu' ? 2 ** 16 : 2 ** 26)], { device });
    for (let round = 0; round < BUSY_ROUNDS; round++) ws.add(counters, 1, { out: counters });
    return counters.slice(0, -1);
  });
}

export const allocatedBytes = (device) => ws.memoryStats(device).allocatedBytes;

/** How many bytes `action` leaves allocated. It must be synchronous, so that no finalizer runs meanwhile. */
export function bytesLeftBy(device, action) {
  const before = allocatedBytes(device);
  action();
  return allocatedBytes(device) - before;
}

/** Collects whatever is unreachable and lets the finalizers run. */
export async function collectGarbage() {
  setFlagsFromString('--expose-gc');
  const collect = runInNewContext('gc');
  for (let pass = 0; pass < 5; pass++) {
    await nextTurn();
    collect();
  }
  await nextTurn();
}
