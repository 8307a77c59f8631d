// What bench/sweep.mjs records, and its tables.
import { figure, percent, times, verdict } from './harness/format.mjs';
import { bandwidthOf } from './harness/measure.mjs';
import { median } from './harness/timing.mjs';

/** @typedef {import('./harness/format.mjs').Table} Table */
/**
 * @typedef {object} SweepResults
 * @property {import('./results.mjs').Results['run']} run
 * @property {number} copyBandwidth In bytes per second.
 * @property {({ name: string, family: string } & import('./harness/measure.mjs').Called)[]} cases
 * @property {{ name: string, calledUs: number, grownUs: number }[]} growth
 * @property {string[]} failures
 */

export const GROWTH = 10;
// A fifth over proportion: the smaller size gets more help from L2.
const MOST_LINEAR = 1.2 * GROWTH;
const CLIFF = 0.5;

/**
 * The cases from the fastest to the slowest, relative to their floors.
 * @param {SweepResults} results
 */
const ranked = ({ cases, copyBandwidth }) =>
  cases.map((one) => ({ ...one, ofFloor: bandwidthOf(one) / copyBandwidth })).sort((a, b) => b.ofFloor - a.ofFloor);

/** @type {(results: SweepResults, worstCount: number) => Record<'growth' | 'sweep' | 'sweep-worst', Table>} */
export function sweepTablesOf(results, worstCount) {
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
