// What bench/sweep.mts records, how each case is judged, and its tables.
import type { RunDescription } from '../harness/command.mjs';
import { figure, percent, type Table, times, verdict } from '../harness/format.mjs';
import { bandwidthOf, type Called } from '../harness/measure.mjs';
import { median } from '../harness/timing.mjs';

export interface CaseResult extends Called {
  name: string;
  family: string;
  computeBound?: boolean;
  /** PyTorch's eager time. */
  peerUs?: number;
  /** For a case with bad data, our time on clean data. */
  cleanUs?: number;
}

export interface SweepResults {
  run: RunDescription;
  seed: number;
  /** In bytes per second. */
  copyBandwidth: number;
  cases: CaseResult[];
  growth: { name: string; calledUs: number; grownUs: number }[];
  failures: string[];
}

export const GROWTH = 10;
// 20% over proportion, since the smaller size gets more help from L2.
const MOST_LINEAR = 1.2 * GROWTH;
// Below this many bytes, L2 and the launch hide the speed of the bus.
const LARGE_BYTES = 2e8;
const NEAR_GAP = 0.8;
const SHORT_CALL_US = 100;
const LIMITS = { leastOfFloor: 0.65, overPeer: 1.1, computeBoundOverPeer: 1.05, overClean: 2 };

/** `gap` is the case's time over the most that any limit allows it, so a case with a gap above 1 misses a limit. */
export function judge(result: CaseResult, copyBandwidth: number) {
  const { bytes = 0, calledUs, computeBound, peerUs, cleanUs } = result;
  const hasFloor = bytes > LARGE_BYTES && !computeBound && cleanUs === undefined;
  const ofFloor = hasFloor ? bandwidthOf(result) / copyBandwidth : undefined;
  const gap = Math.max(
    ofFloor === undefined ? 0 : LIMITS.leastOfFloor / ofFloor,
    calledUs / ((peerUs ?? Infinity) * (computeBound ? LIMITS.computeBoundOverPeer : LIMITS.overPeer)),
    calledUs / ((cleanUs ?? Infinity) * LIMITS.overClean),
  );
  return { ...result, ofFloor, speedUp: peerUs === undefined ? undefined : peerUs / calledUs, gap };
}

export const MOST_TIMINGS = 15;

/** Each side's lowest time. */
export function bestOf(timings: CaseResult[]): CaseResult {
  const lowest = (key: 'calledUs' | 'peerUs' | 'cleanUs') =>
    Math.min(...timings.map((timing) => timing[key] ?? Infinity));
  const [first] = timings;
  return {
    ...first,
    calledUs: lowest('calledUs'),
    peerUs: first.peerUs && lowest('peerUs'),
    cleanUs: first.cleanUs && lowest('cleanUs'),
  };
}

/**
 * A core of a shared host runs at two thirds of its speed for tens of milliseconds at a time, so one timing cannot
 * settle a close race between short calls. Those are timed four times, and more often for as long as they miss.
 */
export function needsAnother(timings: CaseResult[]): boolean {
  // Without its bytes, a case has only the limits that another timing sets.
  const gapOf = (result: CaseResult) => judge({ ...result, bytes: 0 }, 1).gap;
  const best = bestOf(timings);
  if (best.calledUs > SHORT_CALL_US) return timings.length < 2 && gapOf(best) > 1;
  return gapOf(best) > 1 || (timings.length < 4 && gapOf(timings[0]) > NEAR_GAP);
}

export type Judged = ReturnType<typeof judge>;

export const judgeAll = ({ cases, copyBandwidth }: SweepResults) => cases.map((one) => judge(one, copyBandwidth));

function summaryRow(name: string, cases: Judged[]) {
  const medianAndWorst = (key: 'ofFloor' | 'speedUp') => {
    const values = cases.flatMap((one) => one[key] ?? []);
    return values.length > 0 ? [median(values), Math.min(...values)] : [undefined, undefined];
  };
  return [
    name,
    String(cases.length),
    ...medianAndWorst('ofFloor').map(percent),
    ...medianAndWorst('speedUp').map(times),
    String(cases.filter(({ gap }) => gap > 1).length),
  ];
}

export function summaryTable(cases: Judged[]): Table {
  const families = [...new Set(cases.map(({ family }) => family))];
  return [
    ['Ops', 'Cases', 'Median of floor', 'Worst', 'Median over PyTorch', 'Worst', 'Miss a limit'],
    ...families.map((name) =>
      summaryRow(
        name,
        cases.filter(({ family }) => family === name),
      ),
    ),
    ...(families.length > 1 ? [summaryRow('all', cases)] : []),
  ];
}

export const worstTable = (cases: Judged[], count: number): Table => [
  ['Worst gaps', 'µs', 'Of floor', 'PyTorch µs', 'Clean data µs', 'Over its limit'],
  ...cases
    .toSorted((a, b) => b.gap - a.gap)
    .slice(0, count)
    .map(({ name, calledUs, ofFloor, peerUs, cleanUs, gap }) => [
      name,
      figure(calledUs),
      percent(ofFloor),
      figure(peerUs),
      figure(cleanUs),
      times(gap),
    ]),
];

export const growthTable = ({ growth }: SweepResults): Table => [
  ['Workload', 'µs', `µs at ${GROWTH}× the size`, 'Ratio', 'Linear'],
  ...growth.map(({ name, calledUs, grownUs }) => [
    name,
    figure(calledUs),
    figure(grownUs),
    times(grownUs / calledUs),
    verdict(grownUs / calledUs <= MOST_LINEAR),
  ]),
];
