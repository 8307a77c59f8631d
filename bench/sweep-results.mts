// What bench/sweep.mts records, and its tables.
import { figure, percent, type Table, times, verdict } from './harness/format.mjs';
import { bandwidthOf, type Called } from './harness/measure.mjs';
import { median } from './harness/timing.mjs';
import type { Results } from './results.mjs';

export interface SweepResults {
  run: Results['run'];
  /** In bytes per second. */
  copyBandwidth: number;
  cases: ({ name: string; family: string } & Called)[];
  growth: { name: string; calledUs: number; grownUs: number }[];
  failures: string[];
}

export const GROWTH = 10;
// A fifth over proportion: the smaller size gets more help from L2.
const MOST_LINEAR = 1.2 * GROWTH;
const CLIFF = 0.5;

/** The cases from the fastest to the slowest, relative to their floors. */
const ranked = ({ cases, copyBandwidth }: SweepResults) =>
  cases.map((one) => ({ ...one, ofFloor: bandwidthOf(one) / copyBandwidth })).sort((a, b) => b.ofFloor - a.ofFloor);

export function sweepTablesOf(
  results: SweepResults,
  worstCount: number,
): Record<'growth' | 'sweep' | 'sweep-worst', Table> {
  const cases = ranked(results);
  const families = [...new Set(results.cases.map(({ family }) => family))];
  return {
    growth: [
      ['Workload', 'µs', `µs at ${GROWTH}× the size`, 'Ratio', 'Linear'],
      ...results.growth.map(({ name, calledUs, grownUs }) => [
        name,
        figure(calledUs),
        figure(grownUs),
        times(grownUs / calledUs),
        verdict(grownUs / calledUs <= MOST_LINEAR),
      ]),
    ],
    sweep: [
      ['Of floor speed', 'Cases', 'Best', 'Median', 'Worst', 'Under half'],
      ...families.map((family) => {
        const speeds = cases.filter((one) => one.family === family).map(({ ofFloor }) => ofFloor);
        const cliffs = speeds.filter((speed) => speed < CLIFF);
        const spread = [speeds[0], median(speeds), speeds.at(-1)].map(percent);
        return [family, String(speeds.length), ...spread, String(cliffs.length)];
      }),
    ],
    'sweep-worst': [
      ['Slowest cases', 'µs', 'Of floor'],
      ...cases.slice(-worstCount).map(({ name, calledUs, ofFloor }) => [name, figure(calledUs), percent(ofFloor)]),
    ],
  };
}
