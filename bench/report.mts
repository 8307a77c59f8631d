// Turns the JSON of run.mts and sweep.mts into the marked tables of the README and docs/performance.md, and the chart.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import { drawChart } from './chart.mjs';
import { type RunDescription, runCommand } from './harness/command.mjs';
import { figure, markdownTable, milliseconds, percent, ratioOf, type Table, times } from './harness/format.mjs';
import { messageOf } from './harness/measure.mjs';
import type { PeerResult } from './harness/peer.mjs';
import { type AssessedRow, assessRow, floorBandwidth, type Results, tablesOf } from './results.mjs';
import { HEADLINES, ROWS, STEP_ROWS } from './rows.mjs';
import { type AssessedStep, assessStep, stepTable, stepTargetsTable } from './step-results.mjs';
import { judgeAll, summaryTable, type SweepResults, worstTable } from './sweep/results.mjs';

const USAGE = `Usage: node bench/report.mjs FILE.json... [--root DIRECTORY]
The files are from bench/run.mjs or bench/sweep.mjs, oldest first. A row in a later file replaces the same row in an
earlier one. A table for which no file has a row is left as it is.`;

const MARKED = /(<!-- table:(\S+) -->).*?(<!-- \/table -->)/gs;
const WORST_SHOWN = 10;

/** Where a row's figures are from. */
interface Sourced {
  name: string;
  run: RunDescription;
  /** PyTorch's figures are those of an earlier file. */
  borrowedPeer?: boolean;
}

function readResults(path: string): Results | SweepResults {
  let results;
  try {
    results = JSON.parse(readFileSync(path, 'utf8')) as Partial<Results & SweepResults> | null;
  } catch (error) {
    throw new Error(`cannot read ${path}: ${messageOf(error)}`, { cause: error });
  }
  if (!results?.run || !Array.isArray(results.rows ?? results.cases))
    throw new Error(`${path} was not written by bench/run.mjs or bench/sweep.mjs with --json`);
  if (results.run.smoke) throw new Error(`${path} is from a --smoke run, whose figures mean nothing`);
  return { steps: [], ...results } as Results | SweepResults;
}

/** The last of each row, in the order of `known`. One that was timed alone keeps PyTorch's figures on the same card. */
function latest<Row extends Sourced & { peer?: PeerResult }>(rows: Row[], known: { name: string }[]): Row[] {
  const byName = new Map<string, Row>();
  for (const row of rows) {
    const earlier = byName.get(row.name);
    const borrows = !row.peer && earlier?.peer && earlier.run.card === row.run.card;
    const run = { ...row.run, pytorch: earlier?.run.pytorch };
    byName.set(row.name, borrows ? { ...row, run, peer: earlier.peer, borrowedPeer: true } : row);
  }
  const position = (row: Row) => known.findIndex(({ name }) => name === row.name);
  return [...byName.values()].sort((a, b) => position(a) - position(b));
}

function describeSource({ run: { card, date, node, pytorch, seconds = 1 }, borrowedPeer }: Sourced) {
  const peer = pytorch && `PyTorch ${pytorch.split('+')[0]}${borrowedPeer ? ' timed in a separate run' : ''}`;
  return [card, date, `Node ${node}`, peer, seconds !== 1 && `${seconds} s for each figure`].filter(Boolean).join(', ');
}

/** Names the source of most rows, then each other source with its rows, or their number if they are many. */
function captionOf(rows: Sourced[]): string {
  const names = new Map<string, string[]>();
  for (const row of rows) names.set(describeSource(row), [...(names.get(describeSource(row)) ?? []), row.name]);
  const [[usual], ...others] = [...names].sort((a, b) => b[1].length - a[1].length);
  const exceptions = others.map(
    ([source, own]) => `${own.length > 8 ? `${own.length} rows` : own.join('; ')}: ${source}.`,
  );
  return [`Measured on ${usual}.`, ...exceptions].join('\n');
}

const headlineTable = (steps: AssessedStep[], rows: AssessedRow[]): Table => [
  ['Workload', 'warpstep', 'Of floor speed', 'PyTorch', 'PyTorch at its best', 'Speed-up'],
  ...steps.map(({ name, ours, eagerUs, bestUs, speedUp }) => {
    const [own, eager, best] = [ours?.replayedUs, eagerUs, bestUs].map((us) => `${milliseconds(us)} ms`);
    return [HEADLINES.get(name) ?? name, own, '-', eager, best, times(speedUp)];
  }),
  ...rows.map(({ name, ours, floorUs, peerCalledUs, peerReplayedUs }) => {
    const [own, called, best] = [ours?.replayedUs, peerCalledUs, peerReplayedUs].map((us) => `${figure(us)} µs`);
    const [ofFloor, speedUp] = [floorUs, peerReplayedUs].map((us) => ratioOf(us, ours?.replayedUs));
    return [HEADLINES.get(name) ?? name, own, percent(ofFloor), called, best, times(speedUp)];
  }),
];

await runCommand(() => {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: { root: { type: 'string', default: fileURLToPath(new URL('..', import.meta.url)) } },
  });
  if (positionals.length === 0) throw new Error(USAGE);
  const files = positionals.map(readResults);
  const [runs, sweeps] = [files.filter((file) => 'rows' in file), files.filter((file) => 'cases' in file)];

  const allSteps = runs.flatMap(({ steps, run }) => steps.map((step) => ({ ...step, run })));
  const steps = latest(allSteps, STEP_ROWS).map((step) => ({ ...step, ...assessStep(step) }));
  const allRows = runs.flatMap((file) =>
    file.rows.map((row) => ({ ...row, run: file.run, floor: floorBandwidth(file) })),
  );
  const rows = latest(allRows, ROWS).map((row) => ({ ...row, ...assessRow(row, row.floor) }));
  const allCases = sweeps.flatMap((file) => judgeAll(file).map((one) => ({ ...one, run: file.run })));
  const cases = latest(allCases, []);
  const headlineRows = rows.filter(({ name }) => HEADLINES.has(name));

  const tables = new Map<string, [Table, Sourced[]]>([
    ['headline', [headlineTable(steps, headlineRows), [...steps, ...headlineRows]]],
    ['steps', [stepTable(steps), steps]],
    ['step-targets', [stepTargetsTable(steps), steps]],
    ['speed', [tablesOf(rows).speed, rows]],
    ['sweep', [summaryTable(cases), cases]],
    ['sweep-worst', [worstTable(cases, WORST_SHOWN), cases]],
  ]);
  // Both pages are rewritten in memory first, so that a mistake in either changes neither.
  const pages = ['README.md', 'docs/performance.md'].map((page) => {
    const path = join(values.root, page);
    const text = readFileSync(path, 'utf8').replace(MARKED, (old, opening: string, name: string, closing: string) => {
      const entry = tables.get(name);
      if (!entry) throw new Error(`${page} asks for table:${name}; there are ${[...tables.keys()].join(', ')}`);
      const [table, sources] = entry;
      return sources.length === 0 ? old : [opening, markdownTable(table), captionOf(sources), closing].join('\n\n');
    });
    return { path, text };
  });
  for (const { path, text } of pages) writeFileSync(path, text);
  // The floor says little about a row that launches bound, which is judged against PyTorch.
  const large = rows.filter(({ targets }) => targets[0].versus === 'floor');
  if (large.length > 0) {
    const cards = [...new Set(large.map(({ run }) => `${run.card}, ${run.date}`))].join('; ');
    writeFileSync(join(values.root, 'docs/performance.svg'), drawChart(large, cards));
  }
  return [];
});
