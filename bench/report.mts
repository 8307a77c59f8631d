// Turns the JSON of run.mts and sweep.mjs into docs/performance.svg and the tables of docs/performance.md.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import { drawChart } from './chart.mjs';
import { runCommand } from './harness/command.mjs';
import { markdownTable, terabytesPerSecond } from './harness/format.mjs';
import { floorBandwidth, type Results, tablesOf } from './results.mjs';
import { type SweepResults, sweepTablesOf } from './sweep-results.mjs';

const USAGE = 'Usage: node bench/report.mjs RUN.json [SWEEP.json] [--docs DIRECTORY]';
const MARKED = /(<!-- table:(\S+) -->).*?(<!-- \/table -->)/gs;
const WORST_SHOWN = 10;

function readResults(path: string, key: 'rows' | 'cases', command: string): Results & SweepResults {
  const results = JSON.parse(readFileSync(path, 'utf8')) as (Results & SweepResults) | null;
  if (!results || !Array.isArray(results[key])) throw new Error(`${path} was not written by ${command} --json`);
  if (results.run.smoke) throw new Error(`${path} is from a --smoke run, whose figures mean nothing`);
  return results;
}

function machineTable(results: Results) {
  const { card, node, pytorch = '-', date } = results.run;
  return [
    ['Card', 'Copy bandwidth', 'Node', 'PyTorch', 'Date'],
    [card, terabytesPerSecond(floorBandwidth(results)), node, pytorch, date],
  ];
}

await runCommand(() => {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: { docs: { type: 'string', default: fileURLToPath(new URL('../docs', import.meta.url)) } },
  });
  if (positionals.length < 1 || positionals.length > 2) throw new Error(USAGE);
  const [runPath, sweepPath] = positionals;
  const results = readResults(runPath, 'rows', 'bench/run.mjs');
  const sweep = sweepPath && sweepTablesOf(readResults(sweepPath, 'cases', 'bench/sweep.mjs'), WORST_SHOWN);
  const tables = new Map(Object.entries({ machine: machineTable(results), ...tablesOf(results), ...sweep }));

  const page = join(values.docs, 'performance.md');
  const rewritten = readFileSync(page, 'utf8').replace(MARKED, (_, opening: string, name: string, closing: string) => {
    const table = tables.get(name);
    if (!table)
      throw new Error(`${page} asks for table:${name}, but these results give ${[...tables.keys()].join(', ')}`);
    return `${opening}\n\n${markdownTable(table)}\n\n${closing}`;
  });
  writeFileSync(page, rewritten);
  writeFileSync(join(values.docs, 'performance.svg'), drawChart(results));
  return [];
});
