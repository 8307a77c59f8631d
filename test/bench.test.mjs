// The benchmarks run and judge correctly. Nothing here depends on how long anything takes.
import { execFile } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import test from 'ava';
import { gpt2Small, resNet50 } from '../bench/models.mjs';
import { assess } from '../bench/results.mjs';
import { ROWS } from '../bench/rows.mjs';
import { CASES, GROWTH_CASES } from '../bench/sweep-cases.mjs';
import { deviceTest } from './helpers/devices.mjs';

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
  const { rows } = written();
  t.deepEqual(namesOf(rows.filter(({ ours }) => Number.isFinite(ours.calledUs))), namesOf(ROWS));
  t.is(rows.filter(({ oursByDefault }) => oursByDefault).length, 3);
});

deviceTest('every case of the sweep passes its check and is measured', async (t, device) => {
  await bench('sweep', ['--smoke', '--json', json], device);
  const { cases, growth } = written();
  t.deepEqual(namesOf([...cases, ...growth]), namesOf([...CASES, ...GROWTH_CASES]));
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

test('the report rewrites only the marked tables, and refuses a smoke run', async (t) => {
  const page = join(directory, 'performance.md');
  writeFileSync(page, 'before\n<!-- table:speed -->\nstale\n<!-- /table -->\nafter\n');
  writeFileSync(json, JSON.stringify(INVENTED));
  await bench('report', [json, '--docs', directory]);
  const table = /^before\n<!-- table:speed -->\n\n(\|.*\n){2}\| one .* 80\.0% .*\n\n<!-- \/table -->\nafter\n$/;
  t.regex(readFileSync(page, 'utf8'), table);
  t.regex(readFileSync(join(directory, 'performance.svg'), 'utf8'), /a &#60;card&#62;.*>80%</s);

  writeFileSync(json, JSON.stringify({ ...INVENTED, run: { smoke: true } }));
  await t.throwsAsync(bench('report', [json, '--docs', directory]), { message: /from a --smoke run/ });
});
