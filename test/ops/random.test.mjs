import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { ALIGNED, assertSameBits, bitsOf, fenced, peakBytesOf, wideOf } from '../helpers/kernels.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor } from '../helpers/tensors.mjs';
import { castValues, epsilon, FLOAT_DTYPES } from '../reference/cast.mjs';
import { dropoutFactors, normals, philox, seededNormals, uniforms } from '../reference/random.mjs';
import test from '../helpers/test.mjs';

/** Less than a group, a ragged tail, and whole packs in more than one block. */
const SIZES = [1, 13, 8200];

/** One rounding to `dtype`, after a logarithm, a root and a cosine. */
const normalTolerance = (dtype) => ({ rtol: epsilon(dtype), atol: 32 * epsilon(wideOf(dtype)), label: dtype });

test("the reference gives Random123's known answers for Philox4x32-10", (t) => {
  t.deepEqual(philox([0n, 0n, 0n, 0n], [0n, 0n]), [0x6627e8d5n, 0xe169c58dn, 0xbc57ac4cn, 0x9b00dbd8n]);
  const ones = 0xffffffffn;
  t.deepEqual(philox([ones, ones, ones, ones], [ones, ones]), [0x408f276dn, 0x41c83b0en, 0xa20bc7c6n, 0x6d5451fdn]);
});

for (const dtype of FLOAT_DTYPES) {
  deviceTest(`${dtype}: rand gives the reference's bits, and never 1`, async (t, device) => {
    const seed = -(2 ** 40) - 3;
    const generator = new ws.RandomGenerator(seed, { device });
    const belowOne = 1 - epsilon(dtype) / 2;
    const expected = (size, position) =>
      castValues(
        uniforms(size, { seed, position }, dtype === 'float64' ? 53 : 24).map((u) => Math.min(u, belowOne)),
        dtype,
      );
    for (const [position, size] of [0, ...SIZES].entries()) {
      assertSame(t, await ws.rand([size], { generator, dtype }).read(), expected(size, position));
    }
    assertSame(t, await ws.rand([13], { seed, dtype, device }).read(), expected(13, 0));
  });

  deviceTest(`${dtype}: randn matches the reference, with a generator and with a seed`, async (t, device) => {
    const generator = new ws.RandomGenerator(9, { device });
    for (const [position, size] of SIZES.entries()) {
      const drawn = await ws.randn([size], { generator, dtype, std: 0.5 }).read();
      assertClose(
        t,
        drawn.map((x) => 2 * x),
        normals(size, { seed: 9, position }, dtype),
        normalTolerance(dtype),
      );
      const seeded = await ws.randn([size], { seed: -4, dtype, device }).read();
      assertClose(t, seeded, seededNormals(size, -4), normalTolerance(dtype));
    }
  });

  deviceTest(`${dtype}: dropout applies the reference's mask`, async (t, device) => {
    const generator = new ws.RandomGenerator(3, { device });
    const cases = [
      [0, 0.5],
      [1, 0],
      [16, 1],
      [13, 0.3],
      [8200, 0.1],
      [8200, 0.7, 1],
    ];
    for (const [position, [size, p, offset = ALIGNED]] of cases.entries()) {
      const values = new Random().values(size, dtype);
      const y = ws.dropout(fenced(values, { dtype, device, offset }), { p, generator });
      const expected = dropoutFactors(size, { seed: 3, position }, p).map((factor, i) => factor * values[i]);
      assertClose(t, await y.read(), expected, { dtype, label: `${size} at ${p}` });
    }
  });
}

deviceTest('randn with a seed gives the values that it always has', async (t, device) => {
  const drawn = await ws.randn([3], { seed: 1, dtype: 'float64', device }).read();
  assertClose(t, drawn, [-0.36728540342179883, 0.3271662835920535, 0.13683544326959987], normalTolerance('float64'));
});

gpuTest('a draw so large that threads take more of it is right at both ends', async (t, device) => {
  const [size, checked] = [2 ** 25 + 3, 10_000];
  const drawn = ws.randn([size], { seed: 2, device });
  for (const first of [0, size - checked]) {
    const values = await drawn.slice(0, first, first + checked).read();
    assertClose(t, values, seededNormals(checked, 2, first), normalTolerance('float32'));
  }
});

gpuTest('seeded values agree with float64 where the radius is at its extremes too', async (t, device) => {
  // So many values hold dozens whose fraction is within 2^-20 of 0 or 1.
  const [single, double] = ['float32', 'float64'].map((dtype) => ws.randn([2 ** 25], { seed: 3, dtype, device }));
  const { rtol, atol } = normalTolerance('float32');
  t.true((await ws.max(ws.sub(ws.abs(ws.sub(double, single)), ws.mul(ws.abs(double), rtol))).item()) < atol);
});

deviceTest('draws have the right moments, and follow neither their neighbours nor each other', async (t, device) => {
  const count = 100_000;
  const generator = new ws.RandomGenerator(1, { device });
  const [u, a, b] = await Promise.all([ws.rand, ws.randn, ws.randn].map((draw) => draw([count], { generator }).read()));
  const terms = [
    [(i) => u[i], 1 / 2, 1 / 12],
    [(i) => u[i] ** 2, 1 / 3, 4 / 45],
    [(i) => a[i], 0, 1],
    [(i) => a[i] ** 2, 1, 2],
    [(i) => a[i] ** 4, 3, 96],
    [(i) => a[i] * a[(i + 1) % count], 0, 1],
    [(i) => a[i] * b[i], 0, 1],
  ];
  for (const [term, mean, variance] of terms) {
    const average = u.reduce((total, _, i) => total + term(i), 0) / count;
    assertClose(t, [average], [mean], { rtol: 0, atol: 5 * Math.sqrt(variance / count), label: String(term) });
  }
  t.notDeepEqual(await ws.rand([8], { device }).read(), await ws.rand([8], { device }).read());
});

deviceTest(
  'dropout keeps its layout, and its gradient has the same mask whatever is drawn between',
  async (t, device) => {
    const shape = [2, 3, 2, 5];
    const generator = new ws.RandomGenerator(5, { device });
    const ones = makeTensor(Array(60).fill(1), { shape, device, order: [0, 2, 3, 1] });
    const x = ws.parameter(ones);
    const upstream = ws.randn(shape, { seed: 1, device });
    const product = ws.differentiable(() => ({ output: ws.zeros([], { device }), backward: () => [upstream] }));
    const { y } = ws.gradients([x], () => {
      const y = ws.dropout(x.value, { p: 0.5, generator });
      ws.rand([4], { generator });
      return { loss: product(y), y };
    });
    t.deepEqual(y.strides, ones.strides);
    assertSame(t, await y.permute([0, 2, 3, 1]).read(), dropoutFactors(60, { seed: 5 }, 0.5));
    assertSame(t, await x.grad.read(), await ws.mul(y, upstream).read());
    t.is(await generator.stateDict().position.item(), 2);
  },
);

deviceTest('subsequences draw apart from one state dict, and keep their masks going backward', async (t, device) => {
  const x = ws.parameter(ws.full([64], 1, { device }));
  const drawn = [];
  for (const subsequence of [0, 1, 2, 1]) {
    const generator = new ws.RandomGenerator(0, { device, subsequence });
    generator.loadStateDict(new ws.RandomGenerator(3, { device }).stateDict());
    const { y } = ws.gradients([x], () => {
      const y = ws.dropout(x.value, { p: 0.5, generator });
      return { y, loss: ws.smoothL1Loss(y, ws.full([64], -1, { device }), { reduction: 'sum' }) };
    });
    assertSame(t, await x.grad.read(), await y.read());
    drawn.push([await y.read(), await ws.rand([4], { generator }).read()].map(String));
  }
  for (const kind of [0, 1]) t.is(new Set(drawn.map((values) => values[kind])).size, 3);
  t.deepEqual(drawn[1], drawn[3]);
});

deviceTest('the tape keeps no mask', async (t, device) => {
  const x = ws.parameter(ws.zeros([1 << 16], { device }));
  const generator = new ws.RandomGenerator(1, { device });
  const unrelated = ws.zeros([], { device });
  const step = () => {
    ws.dropout(x.value, { p: 0.5, generator });
    return unrelated;
  };
  t.true((await peakBytesOf(device, () => ws.gradients([x], step))) < 4.1 * x.value.size);
});

deviceTest('called, replayed and resumed draws give the same bits, and each draw new ones', async (t, device) => {
  const x = ws.full([100], 1, { device });
  const step = (generator) => ({
    uniform: ws.rand([9], { generator }),
    normal: ws.randn([9], { generator }),
    dropped: ws.dropout(x, { p: 0.5, generator }),
  });
  const called = new ws.RandomGenerator(7, { device });
  const expected = [await bitsOf(step(called))];
  const saved = Object.fromEntries(
    Object.entries(called.stateDict()).map(([key, value]) => [key, value.to({ device: 'cpu' })]),
  );
  expected.push(await bitsOf(step(called)));
  for (const key in expected[0]) t.not(expected[0][key], expected[1][key]);

  // It is made inside the capture, and must not start over with each replay.
  let replayed, results;
  const graph = ws.Graph.capture(
    () => void (results = step((replayed = new ws.RandomGenerator(7, { device })))),
    device,
  );
  const replay = () => (graph.replay(), bitsOf(results));
  for (const bits of expected) assertSameBits(t, await replay(), bits);
  replayed.loadStateDict(saved);
  assertSameBits(t, await replay(), expected[1]);

  const resumed = new ws.RandomGenerator(0, { device });
  resumed.loadStateDict(saved);
  assertSameBits(t, await bitsOf(step(resumed)), expected[1]);
});

deviceTest('bad arguments are named, and draw nothing', async (t, device) => {
  const generator = new ws.RandomGenerator(1, { device });
  const x = ws.zeros([2], { device });
  const { seed, position } = generator.stateDict();
  const refusals = [
    [() => new ws.RandomGenerator(0.5), /^RandomGenerator: expected seed to be an integer, got 0.5/],
    [() => new ws.RandomGenerator(1, { devcie: device }), /unknown option 'devcie'/],
    [() => new ws.RandomGenerator(1, {}, 2), /at most 2 arguments/],
    [() => (generator.seed = 2), /no property 'seed' to assign; use loadStateDict/],
    [() => generator.loadStateDict({ seed: position }), /the key 'position'/],
    [() => generator.loadStateDict({ seed, position: ws.zeros([], { device }) }), /dtype of state\['position'\]/],
    [() => ws.rand([2], { generator, seed: 1 }), /^rand: expected a seed or a generator, got both/],
    [() => ws.rand([2], { generator, dtype: 'int32' }), /dtype .*got 'int32'/],
    [() => ws.randn([2], { generator: {} }), /^randn: expected generator to be a RandomGenerator/],
    [() => ws.Graph.capture(() => void ws.rand([2], { device }), device), /without a seed.*pass a generator/],
    [() => ws.dropout(x, { generator }), /^dropout: expected p to be a number from 0 to 1, got undefined/],
    [() => ws.dropout(x, { p: 1.5, generator }), /p .*got 1.5/],
    [() => ws.dropout(x, { p: 0.5 }), /generator to be a RandomGenerator, got undefined/],
  ];
  for (const [action, message] of refusals) assertInvalid(t, action, message);
  t.deepEqual([await seed.item(), await position.item(), generator.device], [1, 0, device]);
  generator.dispose();
  generator.dispose();
  assertThrows(t, () => ws.rand([2], { generator }), 'ERR_DISPOSED', /generator has been disposed/);
});

gpuTest('a generator of another device is refused', (t, device) => {
  const generator = new ws.RandomGenerator(1, { device: 'cpu' });
  const message = /device of generator to be cuda:\d+, got 'cpu'/;
  assertInvalid(t, () => ws.rand([2], { generator, device }), message);
  assertInvalid(t, () => ws.dropout(ws.zeros([2], { device }), { p: 0.5, generator }), message);
});
