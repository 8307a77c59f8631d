// Measures every workload in rows.mts against its floor and against PyTorch on the same card.
import * as ws from 'warpstep';
import { describeRun, parseCommand, requireGpu, runCommand, select, sizing, writeJson } from './harness/command.mjs';
import { printTables, terabytesPerSecond } from './harness/format.mjs';
import { bandwidthOf, FLOOR_COPY, measureCalled, measureFully, messageOf } from './harness/measure.mjs';
import { measurePeer } from './harness/peer.mjs';
import { type Pace, PACES } from './harness/timing.mjs';
import { assess, bestBy, floorBandwidth, type Results, type RowResult, tablesOf } from './results.mjs';
import { type Row, ROWS } from './rows.mjs';

const USAGE = `Usage: node bench/run.mjs [PATTERN...] [options]
Exits with 1 if a workload throws or gives a wrong result, or PyTorch gives no figure. A missed target is only shown.
  PATTERN        only the workloads whose name matches this regular expression
  --no-peer      leave out PyTorch
  --python PATH  the Python that has PyTorch (python3)`;

async function measureRow({ name, spec, targets }: Row, pace: Pace): Promise<RowResult> {
  try {
    const ours = await measureFully(spec, pace);
    if (spec.op !== 'adam' || spec.skipNonFinite !== false) return { name, targets, ours };
    return { name, targets, ours, oursByDefault: await measureFully({ ...spec, skipNonFinite: true }, pace) };
  } catch (error) {
    return { name, targets, error: messageOf(error) };
  }
}

function print(results: Results) {
  const { run, copyBandwidth } = results;
  const peerCopy = copyBandwidth.peer ? `, PyTorch ${run.pytorch} ${terabytesPerSecond(copyBandwidth.peer)}` : '';
  console.log(`${run.card}${run.smoke ? ', smoke run' : ''}. Times in µs; PT is PyTorch.`);
  console.log(
    `Floor ${terabytesPerSecond(floorBandwidth(results))} (copy: ours ${terabytesPerSecond(copyBandwidth.ours)}${peerCopy})`,
  );
  printTables(tablesOf(results));

  const rows = assess(results);
  const skipped = rows.flatMap(({ name, peer }) =>
    (peer?.variants ?? []).flatMap(({ name: variant, error }) => (error ? [`${name}, ${variant}: ${error}`] : [])),
  );
  for (const note of skipped.slice(0, 3)) console.log(`PyTorch variant failed: ${note.slice(0, 160)}`);
  if (skipped.length > 3) console.log(`and ${skipped.length - 3} more; --json keeps them all`);
  const count = (met: boolean | undefined) => rows.filter((row) => row.met === met).length;
  console.log(`\nTargets: ${count(true)} met, ${count(false)} missed, ${count(undefined)} not judged`);
}

await runCommand(async () => {
  const { values: options, positionals } = parseCommand(USAGE, {
    'no-peer': { type: 'boolean' },
    python: { type: 'string', default: 'python3' },
  });
  const sized = sizing(options.smoke);
  const rows = select(ROWS, positionals).map((row) => ({ ...row, spec: sized(row.spec) }));
  requireGpu(options.smoke);
  const pace = options.smoke ? PACES.smoke : PACES.thorough;

  const floorCopy = sized(FLOOR_COPY);
  const copied = await measureCalled(floorCopy, pace);
  const results: Results = { run: describeRun(options.smoke), copyBandwidth: { ours: bandwidthOf(copied) }, rows: [] };
  for (const row of rows) results.rows.push(await measureRow(row, pace));
  const failures = results.rows.flatMap(({ name, error }) => (error ? [`${name}: ${error}`] : []));
  writeJson(options.json, results);

  if (!options['no-peer']) {
    const specs = [floorCopy, ...rows.map(({ spec }) => spec)];
    const [peerCopy, ...peers] = await measurePeer(specs, { python: options.python, device: ws.defaultDevice(), pace });
    const copyUs = Math.min(
      ...peerCopy.variants.flatMap(({ calledUs, replayedUs }) => [calledUs ?? Infinity, replayedUs ?? Infinity]),
    );
    if (copyUs < Infinity) results.copyBandwidth.peer = bandwidthOf({ ...copied, calledUs: copyUs });
    results.run.pytorch = peerCopy.version;
    for (const [i, peer] of peers.entries()) results.rows[i].peer = peer;
    const missing = [peerCopy, ...peers].filter(({ variants }) => !bestBy(variants, 'calledUs'));
    failures.push(...new Set(missing.map(({ error, variants }) => `PyTorch: ${error ?? variants[0].error}`)));
    writeJson(options.json, results);
  }
  print(results);
  return failures;
});
