// Times queued work with stream events. bench/peer/timing.py times PyTorch the same way.
import * as ws from 'warpstep';

export interface Pace {
  warmUpMs: number;
  batchMs: number;
  /** Fewer are timed when one call outlasts a batch, so that the total stays the same. */
  batches: number;
}

const FEWEST_BATCHES = 3;

export const PACES = {
  // One second in all. A card at its power limit throttles for tenths of a second, which would bias a shorter timing.
  thorough: { warmUpMs: 60, batchMs: 20, batches: 51 },
  brisk: { warmUpMs: 5, batchMs: 1, batches: 25 },
  quick: { warmUpMs: 1, batchMs: 0.5, batches: 7 },
  smoke: { warmUpMs: 0, batchMs: 0, batches: FEWEST_BATCHES },
} satisfies Record<string, Pace>;

/** The thorough pace, cut or stretched to `seconds` for each figure. */
export const paceFor = (seconds = 1): Pace => ({
  ...PACES.thorough,
  batches: Math.ceil(PACES.thorough.batches * seconds),
});

/** Waits for the work queued so far. */
export type Wait = () => Promise<unknown>;

// Few enough that the host never waits for room in the launch queue.
const HOST_BATCH = 16;

export const median = (values: number[]): number => values.toSorted((a, b) => a - b)[values.length >> 1];

export function repeat(run: () => void, calls: number): void {
  for (let i = 0; i < calls; i++) run();
}

/** The median microseconds per call. Batches follow one another with no wait, so the slower of host and device sets it. */
export async function timeBatches(
  run: () => void,
  calls: number,
  batches: number,
  wait: Wait = () => ws.currentStream().synchronize(),
): Promise<number> {
  const stream = ws.currentStream();
  const marks = [stream.record()];
  for (let batch = 0; batch < batches; batch++) {
    repeat(run, calls);
    marks.push(stream.record());
  }
  await wait();
  const spans = await Promise.all(marks.slice(1).map((mark, i) => mark.millisecondsSince(marks[i])));
  for (const mark of marks) mark.dispose();
  return (median(spans) * 1000) / calls;
}

/** Warms up, then gives the median microseconds per call. */
export async function timeCalls(run: () => void, { warmUpMs, batchMs, batches }: Pace, wait?: Wait): Promise<number> {
  let estimate = await timeBatches(run, 1, 1, wait);
  const deadline = performance.now() + warmUpMs;
  for (let calls = 1; performance.now() < deadline; calls *= 2) estimate = await timeBatches(run, calls, 1, wait);
  const callsPerBatch = (batchMs * 1000) / Math.max(estimate, 1);
  const count = Math.max(FEWEST_BATCHES, Math.ceil(batches * Math.min(1, callsPerBatch)));
  return timeBatches(run, Math.max(1, Math.ceil(callsPerBatch)), count, wait);
}

export async function timeReplays(run: () => void, pace: Pace): Promise<number> {
  const graph = ws.Graph.capture(run);
  try {
    return await timeCalls(graph.replay.bind(graph), pace);
  } finally {
    graph.dispose();
  }
}

/** The median microseconds that a call keeps JavaScript busy. */
export async function timeHost(run: () => void, calledUs: number, { batchMs, batches }: Pace): Promise<number> {
  const calls = Math.min(HOST_BATCH, Math.max(1, Math.ceil((batchMs * 1000) / calledUs)));
  const spans = [];
  for (let batch = 0; batch < batches; batch++) {
    const start = performance.now();
    repeat(run, calls);
    spans.push(performance.now() - start);
    await ws.synchronize();
  }
  return (median(spans) * 1000) / calls;
}
