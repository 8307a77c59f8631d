// Times every public op, and the shapes around the rows of rows.mts, against their floors and PyTorch eager.
import { randomInt } from 'node:crypto';
import * as ws from 'warpstep';
import {
  describeRun,
  numberOption,
  parseCommand,
  PEER_OPTIONS,
  PEER_USAGE,
  requireGpu,
  runCommand,
  select,
  sizing,
  writeJson,
} from './harness/command.mjs';
import { printTables, terabytesPerSecond } from './harness/format.mjs';
import { bandwidthOf, FLOOR_COPY, measureCalled, messageOf, rehearse } from './harness/measure.mjs';
import { bestBy, errorOf, PeerWorker } from './harness/peer.mjs';
import { PACES } from './harness/timing.mjs';
import type { Case } from './sweep/builder.mjs';
import { callCases } from './sweep/calls.mjs';
import { GROWTH_CASES, NEIGHBOURS } from './sweep/neighbours.mjs';
import {
  bestOf,
  type CaseResult,
  GROWTH,
  growthTable,
  MOST_TIMINGS,
  needsAnother,
  judgeAll,
  summaryTable,
  type SweepResults,
  worstTable,
} from './sweep/results.mjs';
import { type Argument, replaceTensors, tensorSpecsIn } from './workloads/arguments.mjs';
import { uniformFrom } from './workloads/data.mjs';
import { enlarge, shrink, type Spec } from './workloads/index.mjs';

const USAGE = `Usage: node bench/sweep.mjs [PATTERN...] [options]
Exits with 1 if a case throws or gives a wrong result. A slow case is only shown. If interrupted, it reports what it has.
  PATTERN        only the cases whose name matches this regular expression, such as "^softmax gradient" or "growth"
  --seed N       draws the shapes of an earlier run again
  --quick        every large call, and a sample of the other cases
  --all          list every case, not only the worst
${PEER_USAGE}`;

const LISTED = 80;
const REHEARSAL_MS = 10;
const QUICK_SAMPLE = { calls: 0.15, neighbours: 0.05 };

function listCases(seed: number, { smoke, quick }: { smoke: boolean; quick: boolean }): Case[] {
  if (smoke) return [...callCases('tiny', seed), ...NEIGHBOURS.map((one) => ({ ...one, spec: shrink(one.spec) }))];
  const uniform = uniformFrom(seed);
  const sample = (cases: Case[], share: number) => cases.filter(() => !quick || uniform() < share);
  return [
    ...sample([...callCases('tiny', seed), ...callCases('medium', seed)], QUICK_SAMPLE.calls),
    ...callCases('large', seed),
    ...sample(NEIGHBOURS, QUICK_SAMPLE.neighbours),
  ];
}

/** The same call on clean data, if it has bad data. */
function cleanTwinOf(spec: Spec): Spec | undefined {
  if (spec.op !== 'call' || !tensorSpecsIn(spec.args).some(({ bad }) => bad)) return undefined;
  return { ...spec, args: replaceTensors(spec.args, (tensor) => ({ ...tensor, bad: undefined })) as Argument[] };
}

/** Tiny calls of the same ops. V8 optimises code only after thousands of calls, as in a training loop's first second. */
function rehearsalsFor(cases: Case[], seed: number): Case[] {
  const kindOf = ({ spec }: Case) => spec.op === 'call' && `${spec.callee} ${String(spec.gradient)}`;
  const kinds = new Set(cases.map(kindOf));
  return callCases('tiny', seed).filter((one) => kinds.has(kindOf(one)));
}

await runCommand(async () => {
  const { values: options, positionals } = parseCommand(USAGE, {
    ...PEER_OPTIONS,
    seed: { type: 'string' },
    quick: { type: 'boolean', default: false },
    all: { type: 'boolean' },
  });
  const seed = Math.floor(numberOption('--seed', options.seed, 0) ?? randomInt(1e6));
  const [cases, growthCases] = [listCases(seed, options), options.quick ? [] : GROWTH_CASES];
  const chosen = new Set(select([...cases, ...growthCases], positionals));
  requireGpu(options.smoke);
  const sized = sizing(options.smoke);
  const pace = PACES[options.smoke ? 'smoke' : 'quick'];

  const copyBandwidth = bandwidthOf(await measureCalled(sized(FLOOR_COPY), options.smoke ? pace : PACES.brisk));
  const run = describeRun(options.smoke);
  const results: SweepResults = { run, seed, copyBandwidth, cases: [], growth: [], failures: [] };
  // Python starts now, and imports PyTorch while our calls are rehearsed.
  const peer = options['no-peer'] ? undefined : new PeerWorker(options.python, ws.defaultDevice());
  const interruption = new AbortController();
  for (const signal of ['SIGINT', 'SIGTERM'])
    process.once(signal, () => {
      interruption.abort();
    });
  async function attempt(name: string, measure: () => Promise<unknown>) {
    if (interruption.signal.aborted) return;
    await measure().catch((error: unknown) => results.failures.push(`${name}: ${messageOf(error)}`));
  }

  /** Times both sides, one right after the other, since the speed of a shared host drifts. */
  async function measureCase({ spec, ...labels }: Case): Promise<CaseResult> {
    const clean = cleanTwinOf(spec);
    const cleanUs = clean && (await measureCalled(clean, pace)).calledUs;
    const ours = await measureCalled(spec, pace);
    // A bad label would be a device assert in PyTorch.
    if (clean || !peer || peer.ended) return { ...labels, ...ours, cleanUs };
    const answer = await peer.measure(spec, pace, { eagerOnly: true });
    run.pytorch ??= answer.version;
    const peerUs = bestBy(answer.variants, 'calledUs')?.calledUs;
    if (peerUs === undefined) results.failures.push(`${labels.name}, in PyTorch: ${String(errorOf(answer))}`);
    return { ...labels, ...ours, peerUs };
  }

  const timed = cases.filter((one) => chosen.has(one));
  for (const { name, spec } of options.smoke ? [] : rehearsalsFor(timed, seed))
    await attempt(name, () => rehearse(spec, REHEARSAL_MS));
  // Python's start would take time from whatever was timed beside it.
  const greeting = await peer?.compile([]);
  if (greeting?.error) results.failures.push(greeting.error);

  // Each pass goes over all the cases, so that the timings of one lie well apart.
  const timings = new Map<Case, CaseResult[]>();
  for (let pass = 0; pass < (options.smoke ? 1 : MOST_TIMINGS); pass++) {
    for (const one of timed) {
      const earlier = timings.get(one) ?? [];
      if (earlier.length < pass || (pass > 0 && !needsAnother(earlier))) continue;
      await attempt(one.name, async () => timings.set(one, [...earlier, await measureCase(one)]));
    }
    results.cases = [...timings.values()].map(bestOf);
    if (pass === 0) writeJson(options.json, results);
  }
  for (const { name, spec } of growthCases.filter((one) => chosen.has(one))) {
    await attempt(name, async () => {
      const { calledUs } = await measureCalled(sized(spec), pace);
      const grown = await measureCalled(enlarge(sized(spec), GROWTH), pace);
      results.growth.push({ name, calledUs, grownUs: grown.calledUs });
    });
  }
  if (interruption.signal.aborted) results.failures.unshift('interrupted before every case was timed');

  writeJson(options.json, results);
  const heading = `${run.card}${options.smoke ? ', smoke run' : ''}, --seed ${seed}`;
  console.log(`${heading}. Floor ${terabytesPerSecond(copyBandwidth)}`);
  const judged = judgeAll(results);
  printTables([worstTable(judged, options.all ? Infinity : LISTED), summaryTable(judged), growthTable(results)]);
  await peer?.close();
  return results.failures;
});
