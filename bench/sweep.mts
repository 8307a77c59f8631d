// Times hundreds of neighbouring shapes against their floors, and one row of each op at ten times its size.
import { describeRun, parseCommand, requireGpu, runCommand, select, sizing, writeJson } from './harness/command.mjs';
import { printTables, terabytesPerSecond } from './harness/format.mjs';
import { bandwidthOf, type Called, FLOOR_COPY, measureCalled, messageOf } from './harness/measure.mjs';
import { PACES } from './harness/timing.mjs';
import { CASES, GROWTH_CASES } from './sweep-cases.mjs';
import { GROWTH, type SweepResults, sweepTablesOf } from './sweep-results.mjs';
import { enlarge, type Spec } from './workloads/index.mjs';

const USAGE = `Usage: node bench/sweep.mjs [PATTERN...] [options]
Exits with 1 if a case throws or gives a wrong result. A slow case is only shown.
  PATTERN        only the cases whose name matches this regular expression, such as "softmax f16" or "growth"
  --all          list every case, not only the slowest`;

const LISTED = 80;

await runCommand(async () => {
  const { values: options, positionals } = parseCommand(USAGE, { all: { type: 'boolean' } });
  const chosen = new Set(select([...CASES, ...GROWTH_CASES], positionals));
  requireGpu(options.smoke);
  const sized = sizing(options.smoke);
  const pace = options.smoke ? PACES.smoke : PACES.brisk;

  const copyBandwidth = bandwidthOf(await measureCalled(sized(FLOOR_COPY), options.smoke ? pace : PACES.thorough));
  const results: SweepResults = { run: describeRun(options.smoke), copyBandwidth, cases: [], growth: [], failures: [] };
  const attempt = (name: string, spec: Spec): Promise<Called | undefined> =>
    measureCalled(spec, pace).catch((error: unknown) => void results.failures.push(`${name}: ${messageOf(error)}`));

  for (const { name, family, spec } of CASES.filter((one) => chosen.has(one))) {
    const figures = await attempt(name, sized(spec));
    if (figures) results.cases.push({ name, family, ...figures });
  }
  for (const { name, spec } of GROWTH_CASES.filter((one) => chosen.has(one))) {
    const usual = await attempt(name, sized(spec));
    const grown = usual && (await attempt(name, enlarge(sized(spec), GROWTH)));
    if (usual && grown) results.growth.push({ name, calledUs: usual.calledUs, grownUs: grown.calledUs });
  }

  writeJson(options.json, results);
  console.log(`${results.run.card}${options.smoke ? ', smoke run' : ''}. Floor ${terabytesPerSecond(copyBandwidth)}`);
  printTables(sweepTablesOf(results, options.all ? Infinity : LISTED));
  return results.failures;
});
