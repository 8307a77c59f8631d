// Builds a workload, checks its result and measures it.
import * as ws from 'warpstep';
import { createWorkload, type Spec, type Workload } from '../workloads/index.mjs';
import { type Pace, repeat, timeCalls, timeHost, timeReplays } from './timing.mjs';

export interface Called {
  bytes?: number;
  calledUs: number;
}
export type Figures = Called & { replayedUs?: number; hostUs: number; extraBytes: number };

/** A 1 GiB device-to-device copy, whose bandwidth sets every floor. */
export const FLOOR_COPY: Spec = { op: 'copy', shape: [2 ** 28], from: 'float32', to: 'float32' };

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

/** Waits, and drops the late errors of a workload that has bad labels on purpose. */
async function waitPastFaults() {
  await ws.synchronize().catch((error: unknown) => {
    if (!(error instanceof ws.WarpstepError && /^ERR_INVALID_/.test(error.code))) throw error;
  });
}

async function withChecked<T>(spec: Spec, measure: (workload: Workload) => Promise<T>) {
  const workload = ws.scope(() => createWorkload(spec));
  try {
    await workload.check?.();
    const figures = await measure(workload);
    await workload.checkAfterTiming?.();
    return figures;
  } finally {
    for (const resource of workload.held) resource.dispose();
    if (workload.faults) await waitPastFaults();
  }
}

/**
 * The most that one call holds beyond its inputs and state: outputs, temporaries and scratch. A new stream has no
 * scratch yet, so all that the call needs is counted.
 */
async function peakExtraBytes(run: () => void) {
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

/** Calls a workload without timing it. */
export const rehearse = (spec: Spec, milliseconds: number): Promise<void> =>
  withChecked(spec, ({ run }) => {
    // The first call may load a library.
    run();
    for (const end = performance.now() + milliseconds; performance.now() < end;) repeat(run, 10);
    return Promise.resolve();
  });

export const measureCalled = (spec: Spec, pace: Pace): Promise<Called> =>
  withChecked(spec, async ({ bytes, run, faults, warmUpCalls = 0 }) => {
    if (pace.warmUpMs > 0) repeat(run, warmUpCalls);
    return { bytes, calledUs: await timeCalls(run, pace, faults ? waitPastFaults : undefined) };
  });

export const measureFully = (spec: Spec, pace: Pace): Promise<Figures> =>
  withChecked(spec, async ({ bytes, run, capturable = true, warmUpCalls = 0 }) => {
    if (pace.warmUpMs > 0) repeat(run, warmUpCalls);
    const calledUs = await timeCalls(run, pace);
    return {
      bytes,
      calledUs,
      hostUs: await timeHost(run, calledUs, pace),
      replayedUs: capturable ? await timeReplays(run, pace) : undefined,
      extraBytes: await peakExtraBytes(run),
    };
  });

/** Bytes read and written per second. */
export const bandwidthOf = ({ bytes = 0, calledUs }: Called): number => (bytes / calledUs) * 1e6;
