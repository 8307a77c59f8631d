import { mkdtempSync, readdirSync, readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { mock } from 'node:test';
import * as ws from 'warpstep';
import { imageOf } from '../../dist/ops/kernel/compile.js';
import { programOf } from '../../dist/ops/kernel/definition.js';
import { native } from '../../dist/runtime/addon.js';
import { assertClose, assertInvalid, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest, gpuTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import test from '../helpers/test.mjs';
import { keepBusy, BUSY_ROUNDS } from '../helpers/work.mjs';
import { castValue, DTYPES } from '../reference/cast.mjs';

function hasNvrtc() {
  try {
    return native.nvrtcVersion() > 0;
  } catch {
    return false;
  }
}

/** NVRTC needs no GPU. */
const nvrtcTest = hasNvrtc() ? test : test.skip;

const caches = mkdtempSync(join(tmpdir(), 'warpstep-kernels-'));
test.beforeEach((t) => (process.env.XDG_CACHE_HOME = t.context.cache = mkdtempSync(join(caches, 'cache-'))));
test.after.always(() => rmSync(caches, { recursive: true }));

/** Runs the manual's example against `api`. */
function fromManual(api) {
  const [, code] = /```javascript\nimport .*?\n(.*?)```/s.exec(
    readFileSync(new URL('../../docs/kernels.md', import.meta.url), 'utf8'),
  );
  return new Function('ws', `${code}\nreturn { giou, giouLoss };`)(api);
}

const AFFINE = {
  name: 'affine',
  inputs: { x: 'float32' },
  outputs: { y: 'float32' },
  numbers: { scale: 'float32', shift: 'float64', count: 'int32', first: 'int64' },
  header: '__device__ int own() { return blockIdx.x * blockDim.x + threadIdx.x; }',
  body: 'const int i = own();\nif (i >= first && i < count) y[i] = x[i] * scale + shift; // to the end of the line',
};
const ONE_WARP = { blocks: 1, threads: 32 };
const affineArguments = (x, y, rest) => ({ x, y, scale: 2, shift: 1, count: y.size, first: 0, ...rest });

const narrowing = (dtype) => ({
  name: 'narrow',
  inputs: { x: 'float32' },
  outputs: { narrowed: dtype, doubled: 'float32' },
  body: `const int i = threadIdx.x; ${dtype} value = narrowed[i] = x[i]; value += value; doubled[i] = value;`,
});

const REVERSE = {
  name: 'reverse',
  outputs: { y: 'int32' },
  numbers: { last: 'int32' },
  body: `extern __shared__ int cells[];
    const int i = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    cells[last - i] = 100 * blockIdx.y + i;
    __syncthreads();
    y[12 * blockIdx.y + i] = cells[last - 11 + i];`,
};

nvrtcTest('every dtype and the example compile, to a cubin, or to PTX for a GPU that NVRTC does not know', (t) => {
  const outputs = Object.fromEntries(DTYPES.map((dtype) => [`of_${dtype}`, dtype]));
  const { giou } = fromManual({ kernel: (definition) => definition, differentiable: () => undefined });
  const everyDType = { name: 'exp', outputs, body: 'of_float16[0] = of_bfloat16[0] * INFINITY + NAN;' };
  for (const definition of [giou, everyDType, AFFINE, REVERSE, narrowing('float16'), narrowing('bfloat16')])
    t.is(imageOf(programOf(definition), 75).toString('latin1', 0, 4), '\x7fELF');
  t.regex(String(imageOf(programOf(AFFINE), 990)), /\.entry warpstep_kernel_affine/);
});

nvrtcTest("a compile error has the compiler's words and the user's line numbers", (t) => {
  const compile = (change) => () => imageOf(programOf({ ...AFFINE, ...change }), 90);
  assertInvalid(t, compile({ body: '\n\ny[0] = missing;' }), /^affine: .*affine\.body\(3\): error: .*"missing"/s);
  assertInvalid(t, compile({ header: '\nwrong;' }), /affine\.header\(2\): error/);
});

nvrtcTest('compiled code is kept on disk, and a damaged or unwritable cache costs only time', (t) => {
  const { mock: compiles } = mock.method(native, 'compileKernel');
  t.teardown(() => compiles.restore());
  const countAfter = (definition, capability) => (imageOf(programOf(definition), capability), compiles.callCount());
  const changed = { ...AFFINE, body: 'y[0] = 1;' };
  t.deepEqual(
    [countAfter(AFFINE, 90), countAfter(AFFINE, 90), countAfter(AFFINE, 80), countAfter(changed, 90)],
    [1, 1, 2, 3],
  );
  const folder = join(t.context.cache, 'warpstep/kernels');
  t.is(readdirSync(folder).length, 3);
  for (const name of readdirSync(folder)) truncateSync(join(folder, name), 100);
  t.deepEqual([countAfter(AFFINE, 90), countAfter(AFFINE, 90)], [4, 4]);
  writeFileSync((process.env.XDG_CACHE_HOME = join(t.context.cache, 'file')), '');
  t.deepEqual([countAfter(AFFINE, 90), countAfter(AFFINE, 90)], [5, 6]);
});

test('a wrong definition is refused', (t) => {
  for (const [change, message] of [
    [{ name: 'a"; b' }, /name to be a C identifier/],
    [{ inputs: { 'x, int y': 'float32' } }, /each name in inputs/],
    [{ inputs: { x: 'float' } }, /inputs\.x to be one of/],
    [{ inputs: { y: 'float32' } }, /'y' twice/],
    [{ outputs: {} }, /outputs to be at least one/],
    [{ numbers: { n: 'float16' } }, /numbers\.n/],
    [{ numbers: Object.fromEntries(Array.from({ length: 200 }, (_, i) => [`n${i}`, 'int32'])) }, /at most 128/],
    [{ body: undefined }, /body/],
    [{ source: '' }, /unknown option 'source'/],
  ])
    assertInvalid(t, () => ws.kernel({ ...AFFINE, ...change }), message);
});

deviceTest('wrong arguments and grids are refused', (t, device) => {
  const [affine, x, y] = [ws.kernel(AFFINE), ws.zeros([4], { device }), ws.zeros([4], { device })];
  for (const [change, grid, message] of [
    [{ x: undefined }, {}, /^affine: expected x to be a Tensor/i],
    [{ x: x.to({ dtype: 'float16' }) }, {}, /dtype of x to be float32/],
    [{ count: 2 ** 31 }, {}, /count to be an integer from/],
    [{ count: ws.zeros([], { device }) }, {}, /dtype of count/],
    [{ scale: x }, {}, /scale to be a tensor of one element/],
    [{ z: 1 }, {}, /unknown option 'z'/],
    [{}, { blocks: [1, 70000] }, /blocks\[1\]/],
    [{}, { threads: [64, 64] }, /at most 1024 in all/],
    [{}, { threads: [] }, /threads/],
    [{}, { sharedBytes: -1 }, /sharedBytes/],
  ])
    assertInvalid(t, () => affine(affineArguments(x, y, change), { ...ONE_WARP, ...grid }), message);
  assertInvalid(t, () => affine(affineArguments(x, y), ONE_WARP, 'stray'), /'stray'/);
  const pair = ws.kernel({ name: 'pair', outputs: { a: 'float32', b: 'float32' }, body: ';' });
  assertInvalid(t, () => pair({ a: x, b: x.slice(0, 3) }, ONE_WARP), /outputs a and b to be apart/);
  const weight = ws.parameter(x);
  assertInvalid(t, () => ws.gradients([weight], () => affine(affineArguments(weight.value, y), ONE_WARP)), /gradient/);
});

cpuTest('it says that it needs a GPU', (t, device) => {
  const x = ws.zeros([4], { device });
  assertThrows(t, () => ws.kernel(AFFINE)(affineArguments(x, x), ONE_WARP), 'ERR_DEVICE_UNAVAILABLE', /needs a GPU/);
});

gpuTest('it runs in stream order, on any views, with numbers from the host or the device', async (t, device) => {
  const affine = ws.kernel(AFFINE);
  const x = ws.tensor(
    [
      [1, 2],
      [3, 4],
    ],
    { device },
  );
  const gaps = ws.full([8], -1, { device });
  affine(affineArguments(x.transpose(), gaps.slice(0, 0, 8, 2), { first: 1, shift: 0.5 }), ONE_WARP);
  assertSame(t, await gaps.read(), [-1, -1, 6.5, -1, 4.5, -1, 8.5, -1]);
  const count = ws.full([], 3, { dtype: 'int8', device });
  affine(affineArguments(x, x, { scale: keepBusy(device), count }), ONE_WARP);
  affine(affineArguments(x, x), { blocks: 0, threads: 32 });
  assertSame(t, await x.read(), [BUSY_ROUNDS + 1, 2 * BUSY_ROUNDS + 1, 3 * BUSY_ROUNDS + 1, 4]);
});

gpuTest('its 16-bit floats round to the nearest even value', async (t, device) => {
  const values = [
    1 + 2 ** -8,
    1 + 3 * 2 ** -8,
    1 + 2 ** -11,
    1 + 3 * 2 ** -11,
    -0.1,
    1e-6,
    7e4,
    3.4e38,
    -Infinity,
    NaN,
  ].map(Math.fround);
  for (const dtype of ['float16', 'bfloat16']) {
    const [x, narrowed, doubled] = ['float32', dtype, 'float32'].map((each) =>
      ws.tensor(values, { dtype: each, device }),
    );
    ws.kernel(narrowing(dtype))({ x, narrowed: narrowed.fill(0), doubled }, { blocks: 1, threads: values.length });
    const rounded = values.map((value) => castValue(value, dtype));
    assertSame(t, await narrowed.read(), rounded, dtype);
    assertSame(
      t,
      await doubled.read(),
      rounded.map((value) => castValue(2 * value, dtype)),
      dtype,
    );
  }
});

gpuTest('it takes grids of three dims, and more than 48 KiB of shared memory', async (t, device) => {
  const [reverse, y] = [ws.kernel(REVERSE), ws.zeros([24], { dtype: 'int32', device })];
  const run = (sharedBytes) =>
    reverse({ y, last: sharedBytes / 4 - 1 }, { blocks: [1, 2], threads: [2, 3, 2], sharedBytes });
  assertInvalid(t, () => run(2 ** 24), /sharedBytes to fit/);
  run(60_000);
  assertSame(
    t,
    await y.read(),
    Array.from({ length: 24 }, (_, i) => 100 * Math.floor(i / 12) + 11 - (i % 12)),
  );
});

function referenceGiou(box, target) {
  const area = ([left, top, right, bottom]) => Math.max(0, right - left) * Math.max(0, bottom - top);
  const corners = (low, high) => area(box.map((side, i) => (i < 2 ? low : high)(side, target[i])));
  const [both, around] = [corners(Math.max, Math.min), corners(Math.min, Math.max)];
  const either = area(box) + area(target) - both;
  return 1 - (both / either - (around - either) / around);
}

function randomBoxes(random, count) {
  return Array.from({ length: count }, () => {
    const corner = [random.uniform(0, 3), random.uniform(0, 3)];
    return [...corner, ...corner.map((side) => side + random.uniform(1, 3))].map(Math.fround);
  });
}

gpuTest("the manual's GIoU loss has the right values and gradient", async (t, device) => {
  const random = new Random(5);
  const [boxes, targets] = [randomBoxes(random, 300), randomBoxes(random, 300)];
  const [weight, wanted, { giouLoss }] = [
    ws.parameter(ws.tensor(boxes, { device })),
    ws.tensor(targets, { device }),
    fromManual(ws),
  ];
  ws.gradients([weight], () => ws.sum(giouLoss(weight.value, wanted)));
  const losses = boxes.map((box, i) => referenceGiou(box, targets[i]));
  assertClose(t, await giouLoss(weight.value, wanted).read(), losses, { scale: 2 });
  const step = 1e-8;
  const slopes = boxes.flatMap((box, i) =>
    box.map(
      (side, k) =>
        (referenceGiou(box.with(k, side + step), targets[i]) - referenceGiou(box.with(k, side - step), targets[i])) /
        (2 * step),
    ),
  );
  assertClose(t, await weight.grad.read(), slopes, { scale: 2 });
});

gpuTest(
  'it trains inside a graph, first compiled in the capture, with the bits of the called steps',
  async (t, device) => {
    const random = new Random(6);
    const [boxes, targets] = [randomBoxes(random, 40), ws.tensor(randomBoxes(random, 40), { device })];
    // Another name makes it code that this process has not loaded yet.
    const { giouLoss } = fromManual({ ...ws, kernel: (definition) => ws.kernel({ ...definition, name: 'captured' }) });
    const [replayed, called] = [0, 1].map(() => {
      const weight = ws.parameter(ws.tensor(boxes, { device }));
      const optimizer = new ws.FusedAdam([weight], { lr: 0.02, weightDecay: 0, group: null });
      const step = () => {
        const loss = ws.gradients([weight], () => ws.mean(giouLoss(weight.value, targets)));
        optimizer.step();
        return loss;
      };
      return { weight, step };
    });
    const graph = ws.Graph.capture(replayed.step, device);
    const losses = [];
    for (let step = 0; step < 300; step++) {
      graph.replay();
      called.step().dispose();
      if (step % 299 === 0) losses.push(await graph.result.item());
    }
    t.true(losses[0] > 0.5 && losses[1] < 0.2, String(losses));
    assertSame(t, await replayed.weight.value.read(), await called.weight.value.read());
  },
);
