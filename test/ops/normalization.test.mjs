// softmax, logSoftmax and layerNorm, with their gradients.
import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame, toleranceFor } from '../helpers/assertions.mjs';
import { backward } from '../helpers/backward.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { assertFencesIntact, fenced, wideOf } from '../helpers/kernels.mjs';
import { checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor, readValues } from '../helpers/tensors.mjs';
import { FLOAT_DTYPES } from '../reference/cast.mjs';
import { layerNorm, logSoftmax, logSoftmaxGradient, mapLines, softmaxGradient } from '../reference/general.mjs';
import { absolute, softmax, sum } from '../reference/glue.mjs';
import { sizeOf } from '../reference/layout.mjs';

/** Multiples of 1/32 under 4, which every float dtype holds, so that one reference serves them all. */
const draw = (count, seed) => new Random(seed).integers(count, -127, 128).map((value) => value / 32);

/** A tile's worth of short rows, and rows for part of a warp, a warp, a block, and more than a block's registers. */
const SHAPES = [
  [301, 2],
  [301, 3],
  [301, 7],
  [301, 8],
  [150, 19],
  [5, 250],
  [37, 64],
  [5, 768],
  [3, 1001],
  [3, 2101],
  [2, 4096],
  [2, 33_001],
];

function softmaxProblem(shape, dim) {
  const [values, grads] = [1, 2].map((seed) => draw(sizeOf(shape), seed));
  const along = (fn) => mapLines(shape, dim, [values, grads], fn);
  const probabilities = along(softmax);
  // Each gradient is a difference of terms of this size, made from results that were rounded to the dtype.
  const reach = along((_, line) => Array(line.length).fill(sum(absolute(line))[0]));
  const logs = along(logSoftmax);
  const cases = [
    ['softmax', probabilities, 0, along(softmaxGradient), probabilities.map((p) => 16 * p)],
    ['logSoftmax', logs, 1, along(logSoftmaxGradient), probabilities.map((p, i) => 4 + p * reach[i] * (1 - logs[i]))],
  ];
  return async (t, { dtype, device, layout }) => {
    const [x, grad] = [values, grads].map((all) => makeTensor(all, { shape, dtype, device, ...layout }));
    for (const [op, expected, scale, gradient, gradientScale] of cases) {
      const label = `${op} of ${dtype} [${shape}] along ${dim}`;
      assertClose(t, await ws[op](x, { dim }).read(), expected, { dtype, scale, label });
      const [actual] = backward([x], grad, () => ws[op](x, { dim }));
      const atol = 8 * toleranceFor(dtype).atol;
      assertClose(t, await actual.read(), gradient, {
        dtype,
        atol,
        scale: gradientScale,
        label: `gradient of ${label}`,
      });
    }
  };
}

deviceTest('softmax and logSoftmax, with rows for every size of group', async (t, device) => {
  const inner = [
    [[3, 19, 70], 1],
    [[2, 5, 1096], 1],
    [[45, 33], 0],
    [[300, 3], 0],
  ];
  for (const [shape, dim] of [...SHAPES.map((rows) => [rows, 1]), ...inner]) {
    const check = softmaxProblem(shape, dim);
    for (const dtype of FLOAT_DTYPES) await check(t, { dtype, device });
  }
});

deviceTest('softmax of a very long row survives a masked part, and a part far above the rest', async (t, device) => {
  const length = 250_001;
  const x = ws.full([2, length], -Infinity, { device });
  x.slice(1, 100_000).fill(0);
  x.slice(1, length - 2).fill(200);
  const [probabilities, logs] = await Promise.all([ws.softmax(x).read(), ws.logSoftmax(x).read()]);
  const places = [0, 100_000, length - 3, length - 1].map((column) => length + column);
  t.deepEqual(
    places.map((place) => probabilities[place]),
    [0, 0, 0, 0.5],
  );
  assertClose(
    t,
    places.map((place) => logs[place]),
    [-Infinity, -200, -200, 0].map((log) => log - Math.LN2),
  );
});

deviceTest('softmax and logSoftmax read padded rows where they lie', async (t, device) => {
  for (const shape of [
    [9, 1001],
    [2, 33_001],
  ]) {
    const check = softmaxProblem(shape, 1);
    for (const dtype of ['bfloat16', 'float32']) await check(t, { dtype, device, layout: { padding: 7 } });
  }
});

deviceTest('softmax and logSoftmax over random dims and layouts', (t, device) => {
  const arbitraries = {
    shape: fc.shuffledSubarray([1, 2, 3, 8, 37], { minLength: 3, maxLength: 3 }),
    dim: fc.nat(2),
    dtype: fc.constantFrom(...FLOAT_DTYPES),
    layout: layoutOptions(3),
  };
  return checkProperty(t, arbitraries, (t, { shape, dim, ...rest }) =>
    softmaxProblem(shape, dim)(t, { device, ...rest }),
  );
});

deviceTest('softmax writes out, which may be x or wider, and nothing around it', async (t, device) => {
  for (const shape of [
    [7, 19],
    [3, 301],
  ]) {
    const values = draw(sizeOf(shape), 3);
    const expected = mapLines(shape, 1, [values], softmax);
    for (const offset of [16, 3]) {
      const x = fenced(values, { shape, dtype: 'bfloat16', device, offset });
      const wider = fenced(values, { shape, device, offset });
      for (const out of [wider, x]) {
        t.is(ws.softmax(x, { out }), out);
        assertClose(t, await out.read(), expected, { dtype: out.dtype });
      }
      await assertFencesIntact(t, [x, wider]);
    }
  }
});

deviceTest('a masked logit gets nothing, a NaN spoils its row alone, and channels-last stays', async (t, device) => {
  const x = ws.tensor(
    [
      [0, -Infinity],
      [NaN, 0],
      [-1000, 0],
    ],
    { device },
  );
  t.deepEqual(await readValues(ws.softmax(x)), [1, 0, NaN, NaN, 0, 1]);
  t.deepEqual(await readValues(ws.logSoftmax(x)), [0, -Infinity, NaN, NaN, -1000, 0]);
  const image = ws.zeros([2, 4, 5, 3], { device }).permute([0, 3, 1, 2]);
  t.deepEqual(ws.softmax(image, { dim: 1 }).strides, image.strides);
});

function layerNormProblem(shape) {
  const width = shape.at(-1);
  // A few values may be nearly equal, and then only a large eps keeps their gradient well conditioned.
  const eps = width < 8 ? 1 : undefined;
  const [values, grads, weights, biases] = [sizeOf(shape), sizeOf(shape), width, width].map(draw);
  const expected = layerNorm(values, grads, { weight: weights, bias: biases, eps });
  return async (t, { dtype, columnDType, device, layout }) => {
    const [x, grad] = [values, grads].map((all) => makeTensor(all, { shape, dtype, device, ...layout }));
    const [weight, bias] = [weights, biases].map((all) =>
      makeTensor(all, { dtype: columnDType, device, offset: layout?.offset }),
    );
    const forward = () => ws.layerNorm(x, { weight, bias, eps });
    const results = [forward(), ...backward([x, weight, bias], grad, forward)];
    // Terms reach about 8, and the parameters' gradients sum one for each row.
    const atol = 8 * toleranceFor(wideOf(dtype)).rtol;
    for (const [index, [name, reference]] of Object.entries(expected).entries()) {
      const [own, terms] = index < 2 ? [dtype, 1] : [columnDType, sizeOf(shape) / width];
      t.is(results[index].dtype, own);
      const label = `${name} of ${dtype} [${shape}] with ${columnDType}`;
      assertClose(t, await results[index].read(), reference, {
        dtype: own,
        atol: terms * atol + toleranceFor(own).atol,
        label,
      });
    }
  };
}

deviceTest('layerNorm and its gradients, with rows for every size of group', async (t, device) => {
  // Many rows give each group several, and the widest leave some of their sums in memory.
  const manyRows =
    device === 'cpu'
      ? [[1100, 64]]
      : [
          [40_001, 24],
          [140, 8200],
          [20_001, 33],
          [2300, 301],
          [300, 1001],
          [140, 8201],
          [140, 16_393],
        ];
  for (const shape of [...SHAPES, [2, 16_392], ...manyRows]) {
    const check = layerNormProblem(shape);
    const dtypes = sizeOf(shape) > 100_000 ? ['bfloat16'] : FLOAT_DTYPES;
    for (const dtype of dtypes) await check(t, { dtype, columnDType: wideOf(dtype), device });
  }
});

deviceTest('layerNorm over random layouts, and weights of any dtype', (t, device) => {
  const arbitraries = {
    shape: fc.tuple(fc.constantFrom(1, 3), fc.constantFrom(2, 5), fc.constantFrom(8, 37, 64, 264)),
    dtype: fc.constantFrom(...FLOAT_DTYPES),
    columnDType: fc.constantFrom(...FLOAT_DTYPES),
    layout: fc.oneof(fc.constant({}), layoutOptions(3)),
  };
  return checkProperty(t, arbitraries, (t, { shape, ...rest }) => layerNormProblem(shape)(t, { device, ...rest }), {
    runs: 80,
  });
});

deviceTest('layerNorm needs no weight, works in place, far from 0 and on nothing', async (t, device) => {
  const x = ws.tensor(
    Array.from({ length: 64 }, (_, index) => 1e6 + 2 * (index % 2)),
    { device },
  );
  ws.layerNorm(x, { eps: 3, out: x });
  assertClose(
    t,
    await x.read(),
    Array.from({ length: 64 }, (_, index) => (index % 2) - 0.5),
  );
  const [none, weight] = [ws.empty([0, 3], { device }), ws.full([3], 1, { device })];
  assertSame(t, await backward([weight], none, () => ws.layerNorm(none, { weight }))[0].read(), [0, 0, 0]);
});

deviceTest('bad arguments are named', (t, device) => {
  const x = ws.zeros([2, 3], { device });
  for (const [call, message] of [
    [() => ws.softmax(x, { dim: 2 }), /^softmax: expected dim .*, got 2/],
    [() => ws.logSoftmax(x, -1), /^logSoftmax: expected options to be an object, got -1/],
    [() => ws.layerNorm(x, { weight: x }), /^layerNorm: expected the shape of weight to be \[3\], got \[2, 3\]/],
    [() => ws.layerNorm(x, { eps: -1 }), /^layerNorm: expected eps .*, got -1/],
    [() => ws.layerNorm(ws.zeros([], { device })), /^layerNorm: expected the shape of x .*, got \[\]/],
  ]) {
    assertInvalid(t, call, message);
  }
});
