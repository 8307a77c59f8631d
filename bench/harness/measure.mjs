// Builds a workload, checks its result and measures it.
import * as ws from 'warpstep';
import { createWorkload } from '../workloads/index.mjs';
import { timeCalls, timeHost, timeReplays } from './timing.mjs';

/** @typedef {import('../workloads/index.mjs').Spec} Spec */
/** @typedef {import('../workloads/index.mjs').Workload} Workload */
/** @typedef {import('./timing.mjs').Pace} Pace */
/** @typedef {{ bytes?: number, calledUs: number }} Called */
/** @typedef {Called & { replayedUs?: number, hostUs: number, extraBytes: number }} Figures */

/**
 * A 1 GiB device-to-device copy, whose bandwidth sets every floor.
 * @type {Spec}
 */
export const FLOOR_COPY = { op: 'copy', shape: [2 ** 28], from: 'float32', to: 'float32' };

/** @type {(error: unknown) => string} */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * @template T
 * @param {Spec} spec
 * @param {(workload: Workload) => Promise<T>} measure
 */
async function withChecked(spec, measure) {
  const workload = ws.scope(() => createWorkload(spec));
  try {
    await workload.check();
    const figures = await measure(workload);
    await workload.checkAfterTiming?.();
    return figures;
  } finally {
    for (const resource of workload.held) resource.dispose();
  }
}

/**
 * The most that one call holds beyond its inputs and state: outputs, temporaries and scratch. A new stream has no
 * scratch yet, so all that the call needs is counted.
 * @param {() => void} run
 */
async function peakExtraBytes(run) {
  const stream = new ws.Stream();
  try {
    await ws.synchronize();
    ws.resetPeakMemory();
    const before = ws.memoryStats();
    ws.withStream(stream, run);
    const after = ws.memoryStats();
    await stream.synchronize();
    return after.peakBytes - before.allocatedBytes + (after.scratchBytes - before.scratchBytes);
  } finally {
    stream.dispose();
  }
}

/** @type {(spec: Spec, pace: Pace) => Promise<Called>} */
export const measureCalled = (spec, pace) =>
  withChecked(spec, async ({ bytes, run }) => ({ bytes, calledUs: await timeCalls(run, pace) }));

/** @type {(spec: Spec, pace: Pace) => Promise<Figures>} */
export const measureFully = (spec, pace) =>
  withChecked(spec, async ({ bytes, run, capturable = true, warmUpCalls = 0 }) => {
    if (pace.warmUpMs > 0) for (let i = 0; i < warmUpCalls; i++) run();
    const calledUs = await timeCalls(run, pace);
    return {
      bytes,
      calledUs,
      hostUs: await timeHost(run, calledUs, pace),
      replayedUs: capturable ? await timeReplays(run, pace) : undefined,
      extraBytes: await peakExtraBytes(run),
    };
  });

/**
 * Bytes read and written per second.
 * @type {(figures: Called) => number}
 */
export const bandwidthOf = ({ bytes = 0, calledUs }) => (bytes / calledUs) * 1e6;
