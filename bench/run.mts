// Measures every workload in rows.mts against its floor and against PyTorch on the same card.
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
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
import { bandwidthOf, FLOOR_COPY, measureCalled, measureFully, messageOf } from './harness/measure.mjs';
import { bestBy, compilePeer, errorOf, measurePeer } from './harness/peer.mjs';
import { type Pace, paceFor, PACES } from './harness/timing.mjs';
import { assess, floorBandwidth, type Results, type RowResult, tablesOf } from './results.mjs';
import { type Row, ROWS, STEP_ROWS, type StepRow } from './rows.mjs';
import { assessStep, type StepFigures, type StepResult, stepTable, stepTargetsTable } from './step-results.mjs';
import { shrinkStep } from './workloads/index.mjs';

const USAGE = `Usage: node bench/run.mjs [PATTERN...] [options]
Exits with 1 if a workload throws or gives a wrong result, or PyTorch gives no figure. A missed target is only shown.
  PATTERN        only the workloads whose name matches this regular expression; "training" picks the whole steps
  --seconds S    how long each figure is timed for (1)
  --compile-only time nothing: compile PyTorch's side, so that a later run finds it in PyTorch's cache
${PEER_USAGE}`;

const STEP_PROGRAM = fileURLToPath(new URL('step.mjs', import.meta.url));

async function measureRow({ name, spec, targets }: Row, pace: Pace): Promise<RowResult> {
  try {
    const ours = await measureFully(spec, pace);
    if (spec.op !== 'adam' || spec.skipNonFinite !== false) return { name, targets, ours };
    return { name, targets, ours, oursByDefault: await measureFully({ ...spec, skipNonFinite: true }, pace) };
  } catch (error) {
    return { name, targets, error: messageOf(error) };
  }
}

const measureStep = ({ name, target }: StepRow, flags: string[]) =>
  new Promise<StepResult>((resolve) => {
    execFile(process.execPath, [STEP_PROGRAM, name, ...flags], (failure, stdout, stderr) => {
      if (failure) resolve({ name, target, error: stderr.trim() || `it ended with ${failure.signal ?? failure.code}` });
      else resolve({ name, target, ours: JSON.parse(stdout) as StepFigures });
    });
  });

function print(results: Results) {
  const { run, copyBandwidth } = results;
  const peerCopy = copyBandwidth.peer ? `, PyTorch ${run.pytorch ?? ''} ${terabytesPerSecond(copyBandwidth.peer)}` : '';
  console.log(`${run.card}${run.smoke ? ', smoke run' : ''}. Times in µs unless stated; PT is PyTorch.`);
  console.log(
    `Floor ${terabytesPerSecond(floorBandwidth(results))} (copy: ours ${terabytesPerSecond(copyBandwidth.ours)}${peerCopy})`,
  );
  const [steps, rows] = [results.steps.map(assessStep), assess(results)];
  printTables([stepTable(steps), stepTargetsTable(steps), ...Object.values(tablesOf(rows))]);

  const skipped = [...steps, ...rows].flatMap(({ name, peer }) =>
    (peer?.variants ?? []).flatMap(({ name: variant, error }) => (error ? [`${name}, ${variant}: ${error}`] : [])),
  );
  for (const note of skipped.slice(0, 3)) console.log(`PyTorch variant failed: ${note}`);
  if (skipped.length > 3) console.log(`and ${skipped.length - 3} more; --json keeps them all`);
  const verdicts = [...steps.flatMap(({ met }) => Object.values(met)), ...rows.map(({ met }) => met)];
  const count = (wanted: boolean | undefined) => verdicts.filter((met) => met === wanted).length;
  console.log(`\nTargets: ${count(true)} met, ${count(false)} missed, ${count(undefined)} not judged`);
}

await runCommand(async () => {
  const { values: options, positionals } = parseCommand(USAGE, {
    ...PEER_OPTIONS,
    seconds: { type: 'string' },
    'compile-only': { type: 'boolean' },
  });
  const { smoke, json, python } = options;
  const chosen = new Set(select([...STEP_ROWS, ...ROWS], positionals));
  const sized = sizing(smoke);
  const rows = ROWS.filter((row) => chosen.has(row)).map((row) => ({ ...row, spec: sized(row.spec) }));
  const steps = STEP_ROWS.filter((row) => chosen.has(row));
  const specs = [...steps.map(({ spec }) => (smoke ? shrinkStep(spec) : spec)), ...rows.map(({ spec }) => spec)];
  const seconds = numberOption('--seconds', options.seconds, 0) ?? 1;
  const pace = smoke ? PACES.smoke : paceFor(seconds);
  requireGpu(smoke);
  const device = ws.defaultDevice();
  if (options['compile-only']) return compilePeer(specs, { python, device });

  const stepResults = [];
  for (const step of steps) stepResults.push(await measureStep(step, [smoke ? '--smoke' : `--seconds=${seconds}`]));
  const floorCopy = sized(FLOOR_COPY);
  const copied = await measureCalled(floorCopy, pace);
  const results: Results = {
    run: { ...describeRun(smoke), seconds },
    copyBandwidth: { ours: bandwidthOf(copied) },
    steps: stepResults,
    rows: [],
  };
  for (const row of rows) results.rows.push(await measureRow(row, pace));
  const all = [...results.steps, ...results.rows];
  const failures = all.flatMap(({ name, error }) => (error ? [`${name}: ${error}`] : []));
  writeJson(json, results);

  if (!options['no-peer']) {
    // PyTorch takes minutes to compile, so progress is shown and each figure is saved as it comes.
    const names = ['the copy', ...all.map(({ name }) => name)];
    const peers = [];
    for await (const peer of measurePeer([floorCopy, ...specs], pace, { python, device })) {
      console.error(`PyTorch: ${names[peers.length]}, at ${process.uptime().toFixed(0)} s`);
      if (peers.length > 0) all[peers.length - 1].peer = peer;
      else {
        const times = peer.variants.flatMap(({ calledUs, replayedUs }) => [calledUs, replayedUs]);
        const copyUs = Math.min(...times.map((us) => us ?? Infinity));
        if (copyUs < Infinity) results.copyBandwidth.peer = bandwidthOf({ ...copied, calledUs: copyUs });
        results.run.pytorch = peer.version;
      }
      peers.push(peer);
      writeJson(json, results);
    }
    const missing = peers.filter(({ variants }) => !bestBy(variants, 'calledUs'));
    failures.push(...new Set(missing.map((peer) => `PyTorch: ${errorOf(peer) ?? 'no figure'}`)));
  }
  print(results);
  return failures;
});
