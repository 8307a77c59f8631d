// The benchmarks run and judge correctly. Nothing here depends on how long anything takes.
import { execFile } from 'node:child_process';
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import * as ws from 'warpstep';
import { gpt2Small, resNet50 } from '../bench/models.mjs';
import { assess } from '../bench/results.mjs';
import { ROWS, STEP_ROWS } from '../bench/rows.mjs';
import { assessStep } from '../bench/step-results.mjs';
import { callCases } from '../bench/sweep/calls.mjs';
import { GROWTH_CASES, NEIGHBOURS } from '../bench/sweep/neighbours.mjs';
import { judge } from '../bench/sweep/results.mjs';
import { prepareCall } from '../bench/workloads/call.mjs';
import { deviceTest } from './helpers/devices.mjs';
import test from './helpers/test.mjs';

const directory = mkdtempSync(join(tmpdir(), 'warpstep-bench-'));
test.after.always(() => rmSync(directory, { recursive: true }));

function bench(script, args, device = 'cpu', nodeOptions = []) {
  const path = fileURLToPath(new URL(`../bench/${script}.mjs`, import.meta.url));
  const env = { ...process.env, WARPSTEP_DEVICE: device };
  return promisify(execFile)(process.execPath, [...nodeOptions, path, ...args], { env });
}

const json = join(directory, 'results.json');
const written = () => JSON.parse(readFileSync(json, 'utf8'));
const namesOf = (rows) => rows.map(({ name }) => name);

deviceTest('every row passes its check and is measured', async (t, device) => {
  await bench('run', ['--smoke', '--no-peer', '--json', json], device);
  const { steps, rows } = written();
  t.deepEqual(namesOf(steps.filter(({ ours }) => Object.values(ours).every((value) => value > 0))), namesOf(STEP_ROWS));
  t.deepEqual(namesOf(rows.filter(({ ours }) => Number.isFinite(ours.calledUs))), namesOf(ROWS));
  t.is(rows.filter(({ oursByDefault }) => oursByDefault).length, 3);
});

deviceTest('every case of the sweep passes its check and is measured', async (t, device) => {
  await bench('sweep', ['--smoke', '--no-peer', '--seed', '7', '--json', json], device);
  const { cases, growth } = written();
  t.deepEqual(namesOf([...cases, ...growth]), namesOf([...callCases('tiny', 7), ...NEIGHBOURS, ...GROWTH_CASES]));
});

const NOT_OPS = {
  runtime: `currentStream defaultDevice deviceName devices Graph memoryStats resetPeakMemory scope Stream StreamEvent
    synchronize Tensor WarpstepError withStream`,
  'launch nothing of their own': 'detach differentiable empty fromPointer gradients parameter RandomGenerator',
  "the user's own code": 'kernel',
  'uploads and files': 'fromBytes load loadState save saveState tensor',
  'timed across ranks by bench/collectives.mts': 'initProcessGroup ProcessGroup',
  "FusedAdam's kernels and the collectives": 'ShardedAdam',
};

test('every exported op has a case in the sweep', (t) => {
  const swept = new Set(callCases('large', 1).map(({ spec }) => spec.callee));
  if (NEIGHBOURS.some(({ spec }) => spec.op === 'adam')) swept.add('FusedAdam');
  const excused = Object.values(NOT_OPS).flatMap((names) => names.split(/\s+/));
  const functions = Object.keys(ws).filter((name) => typeof ws[name] === 'function');
  t.deepEqual(
    functions.filter((name) => !swept.has(name) && !excused.includes(name)),
    [],
  );
  t.deepEqual(
    excused.filter((name) => !functions.includes(name)),
    [],
  );
});

test('a large input gets its gradient as an activation does, with a copy only if it is shared', async (t) => {
  const x = { shape: [3, 5], dtype: 'float32' };
  const prepare = (callee, ...args) => prepareCall({ op: 'call', callee, args, gradient: true }, 0);
  const [shared, own] = [prepare('add', x, 1), prepare('exp', x)];
  for (const { run } of [shared, own]) run();
  t.deepEqual(await shared.grads[0].read(), await shared.upstream.read());
  t.deepEqual(await own.grads[0].read(), new Float32Array(15));
});

test('a seed fixes the shapes of the sweep, and another seed changes some', (t) => {
  t.deepEqual(namesOf(callCases('large', 1)), namesOf(callCases('large', 1)));
  t.notDeepEqual(namesOf(callCases('large', 1)), namesOf(callCases('large', 2)));
});

test("a case's gap is its time over the tightest limit that applies to it", (t) => {
  const gapOf = (figures) => Number(judge({ bytes: 1e9, calledUs: 2000, ...figures }, 1e12).gap.toFixed(6));
  t.is(gapOf({}), 1.3);
  t.is(gapOf({ peerUs: 2000 / 2.2 }), 2);
  t.is(gapOf({ peerUs: 2000 / 1.05, computeBound: true }), 1);
  t.is(gapOf({ bytes: 1e6, peerUs: 4000 / 1.1 }), 0.5);
  t.is(gapOf({ cleanUs: 250 }), 4);
});

deviceTest('the collectives run in a world of one', async (t, device) => {
  await bench('collectives', ['--smoke', '--json', json], device);
  t.deepEqual([...new Set(namesOf(written().collectives))], ['all-gather', 'all-reduce', 'reduce-scatter']);
});

test('a wrong result fails its row, and the run goes on', async (t) => {
  const sabotage = join(directory, 'no-step.mjs');
  const library = JSON.stringify(new URL('../dist/index.js', import.meta.url).href);
  writeFileSync(sabotage, `import { FusedAdam } from ${library}; FusedAdam.prototype.step = () => {};`);
  const args = ['AdamW.*GPT|tiny', '--smoke', '--no-peer', '--json', json];
  const { code, stderr } = await t.throwsAsync(bench('run', args, 'cpu', ['--import', sabotage]));
  t.is(code, 1);
  t.regex(stderr, /FAILED AdamW f32 GPT-2: m of tensor 0/);
  const [wrong, next] = written().rows;
  t.is(wrong.ours, undefined);
  t.truthy(next.ours);
});

test('a missing Python is a failure that names the remedy', async (t) => {
  const { stderr } = await t.throwsAsync(bench('run', ['tiny', '--smoke', '--python', join(directory, 'absent')]));
  t.regex(stderr, /ENOENT.*--no-peer/);
});

test('the models have their published sizes', (t) => {
  const measure = (sizes) => [sizes.length, sizes.reduce((a, b) => a + b)];
  t.deepEqual(measure(gpt2Small()), [148, 124_439_808]);
  t.deepEqual(measure(resNet50()), [161, 25_557_032]);
});

const INVENTED = {
  run: { card: 'a <card>', node: 'v20', pytorch: '2', date: '2000-01-01', smoke: false },
  copyBandwidth: { ours: 0.5e12, peer: 1e12 },
  steps: [
    {
      name: 'ResNet-50 training',
      target: 1.3,
      ours: { calledUs: 12000, replayedUs: 10000, convolutionUs: 6000, firstStepSeconds: 3, peakBytes: 2 ** 31 },
      peer: {
        variants: [
          { name: 'eager', calledUs: 30000, replayedUs: 28000, peakBytes: 2 ** 32 },
          { name: 'compile', calledUs: 21000, replayedUs: 20000, peakBytes: 2 ** 30 },
        ],
      },
    },
  ],
  rows: [
    {
      name: 'one',
      targets: [{ ours: 'called', versus: 'floor', ratio: 0.9 }],
      ours: { bytes: 1e8, calledUs: 125, replayedUs: 100 },
      peer: {
        variants: [
          { name: 'eager', calledUs: 200, replayedUs: 190 },
          { name: 'compile', calledUs: 300, replayedUs: 110 },
          { name: 'broken', error: 'no' },
        ],
      },
    },
  ],
};

test("a row's called figure is judged against the faster copy and PyTorch's best variants", (t) => {
  const expected = { floorUs: 100, ofFloor: 0.8, met: false, peerCalledUs: 200, peerReplayedUs: 110, keepsUp: false };
  t.like(assess(INVENTED)[0], expected);
});

test("a whole step is judged against PyTorch's compiled step, and not at all without it", (t) => {
  const [step] = INVENTED.steps;
  t.like(assessStep(step), { speedUp: 2, met: { speed: true, called: false, start: true, memory: false } });
  const { speedUp, met } = assessStep({ ...step, peer: { variants: step.peer.variants.slice(0, 1) } });
  t.deepEqual([speedUp, met.speed, met.memory], [undefined, undefined, undefined]);
});

/** Runs the report on pages with stale tables, and gives what it makes of them. */
async function report(...runs) {
  const root = mkdtempSync(join(directory, 'report-'));
  const stale = (name) => `<!-- table:${name} -->\nstale\n<!-- /table -->\n`;
  mkdirSync(join(root, 'docs'));
  writeFileSync(join(root, 'README.md'), stale('headline'));
  writeFileSync(join(root, 'docs/performance.md'), `before\n${['speed', 'sweep'].map(stale).join('')}after\n`);
  const paths = runs.map((_, i) => join(root, `${i}.json`));
  for (const [i, path] of paths.entries()) writeFileSync(path, JSON.stringify(runs[i]));
  await bench('report', [...paths, '--root', root]);
  const [readme, page, chart] = ['README.md', 'docs/performance.md', 'docs/performance.svg'].map((name) =>
    readFileSync(join(root, name), 'utf8'),
  );
  return { readme, page, chart };
}

test('the report rewrites only the marked tables that it has figures for, and names their source', async (t) => {
  const { readme, page, chart } = await report(INVENTED);
  t.regex(page, /^before\n<!-- table:speed -->\n\n(\|.*\n){2}\| one .* 80\.0% .*\n\nMeasured on a <card>, 2000-01-01/);
  t.regex(page, /<!-- table:sweep -->\nstale\n<!-- \/table -->\nafter\n$/);
  t.regex(readme, /\| ResNet-50 .* 10\.00 ms .* 30\.00 ms .* 20\.00 ms .* 2\.00× \|/);
  t.regex(chart, /a &#60;card&#62;.*>80%</s);
});

test("a later run replaces a row, and keeps PyTorch's figures only on the same card", async (t) => {
  const [step] = INVENTED.steps;
  const alone = (card) => ({
    ...INVENTED,
    run: { card, node: 'v20', date: '2000-01-02' },
    steps: [{ ...step, ours: { ...step.ours, replayedUs: 5000 }, peer: undefined }],
    rows: [],
  });
  const same = await report(INVENTED, alone('a <card>'));
  t.regex(same.readme, / 4\.00× \|\n\n.*2000-01-02.*PyTorch 2 timed in a separate run/);
  t.regex(same.page, /\| one .*2000-01-01/s);
  const other = await report(INVENTED, alone('another card'));
  t.regex(other.readme, / 5\.00 ms .* - \|\n\nMeasured on another card, 2000-01-02, Node v20\.\n/);
});

test('the report refuses a smoke run, and a file that is no run', async (t) => {
  await t.throwsAsync(report({ ...INVENTED, run: { smoke: true } }), { message: /from a --smoke run/ });
  await t.throwsAsync(report(null), { message: /0\.json was not written by/ });
});
