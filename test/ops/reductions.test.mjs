// mean, max, min, argmax and argmin, and every reduction's dims. rows.test.mjs has more on sum and argmax.
import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame, summed } from '../helpers/assertions.mjs';
import { backward } from '../helpers/backward.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { peakBytesOf, wideOf } from '../helpers/kernels.mjs';
import { checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor, readValues } from '../helpers/tensors.mjs';
import { FLOAT_DTYPES } from '../reference/cast.mjs';
import { mean, placesAlong } from '../reference/general.mjs';
import { absolute, argmax, sum } from '../reference/glue.mjs';
import { broadcast, sizeOf } from '../reference/layout.mjs';

const argmin = (values) => argmax(values.map((value) => -value));
const REFERENCES = {
  sum: (values) => sum(values)[0],
  mean,
  max: (values) => values[argmax(values)],
  min: (values) => values[argmin(values)],
  argmax,
  argmin,
};

const groupsOf = (values, shape, dims) =>
  placesAlong(shape, dims).map((places) => places.map((place) => values[place]));

deviceTest('every reduction, over random dims, shapes, layouts and dtypes', (t, device) => {
  const arbitraries = {
    op: fc.constantFrom(...Object.keys(REFERENCES)),
    dtype: fc.constantFrom(...FLOAT_DTYPES),
    shape: fc.shuffledSubarray([1, 2, 3, 4, 8, 19], { minLength: 4, maxLength: 4 }),
    chosen: fc.shuffledSubarray([0, 1, 2, 3], { minLength: 1 }),
    repeatedDim: fc.constantFrom(-1, -1, -1, 0, 2, 3),
    keepDims: fc.boolean(),
    layout: layoutOptions(4),
  };
  const check = async (t, { op, dtype, shape, chosen, repeatedDim, keepDims, layout }) => {
    const searches = op.startsWith('arg');
    const dims = searches ? chosen.slice(0, 1) : chosen;
    const stored = shape.map((extent, dim) => (dim === repeatedDim ? 1 : extent));
    const values = new Random(sizeOf(shape)).values(sizeOf(stored), dtype);
    const x = makeTensor(values, { shape: stored, dtype, device, ...layout }).expand(shape);
    const result = ws[op](x, { dim: searches ? dims[0] : dims, keepDims });
    const expectedShape = shape.flatMap((extent, dim) => (!dims.includes(dim) ? [extent] : keepDims ? [1] : []));
    t.deepEqual([result.shape, result.dtype], [expectedShape, searches ? 'int32' : dtype]);
    const groups = groupsOf(broadcast(values, stored, shape), shape, dims);
    const [actual, expected] = [await result.read(), groups.map(REFERENCES[op])];
    if (op !== 'sum' && op !== 'mean') return assertSame(t, actual, expected);
    assertClose(
      t,
      actual,
      expected,
      summed({ dtype, magnitudes: groups.map(absolute).map(REFERENCES[op]), roundings: 8 }),
    );
  };
  return checkProperty(t, arbitraries, check, { runs: 300 });
});

deviceTest('long, short, wide and narrow reductions see every element once', async (t, device) => {
  // Small integers sum exactly, and have many ties. A few larger ones move the maximum away from the start.
  const random = new Random(1);
  const pool = Array.from({ length: 300_000 }, () => random.integer(0, 8) + (random.bits() % 4096 === 0 ? 9 : 0));
  for (const [shape, dim] of [
    ...[
      [2, 140_001],
      [9, 2048],
      [7, 1001],
      [999, 32],
      [1501, 19],
      [5001, 8],
      [3001, 2],
      [3001, 3],
      [1501, 7],
    ].map((rows) => [rows, 1]),
    ...[
      [5001, 36],
      [401, 720],
      [9001, 8],
      [40_001, 3],
      [3, 4104],
      [700, 131],
      [1029, 131],
      [70_003, 2],
    ].map((columns) => [columns, 0]),
    [[5, 300, 12], 1],
    [[3, 2400, 19], 1],
  ]) {
    const values = pool.slice(0, sizeOf(shape));
    const groups = groupsOf(values, shape, [dim]);
    const [sums, places] = [groups.map(REFERENCES.sum), groups.map(argmax)];
    const source = ws.tensor(Int8Array.from(values), { shape, device });
    for (const dtype of FLOAT_DTYPES) {
      const [x, label] = [source.to({ dtype }), `${dtype} [${shape}] along ${dim}`];
      const out = ws.empty(shape.toSpliced(dim, 1), { dtype: wideOf(dtype), device });
      assertSame(t, await ws.sum(x, { dim, out }).read(), sums, label);
      assertSame(t, await ws.argmax(x, { dim }).read(), places, label);
    }
  }
});

deviceTest('a dense layout is reduced without a copy', async (t, device) => {
  const x = ws.full([4, 32, 32, 36], 1, { dtype: 'bfloat16', device }).permute([0, 3, 1, 2]);
  const out = ws.empty([36], { device });
  const reduce = () => ws.sum(x, { dim: [0, 2, 3], out });
  // The first call may allocate the stream's scratch memory.
  reduce();
  t.true((await peakBytesOf(device, reduce)) < x.size);
  assertSame(t, await out.read(), Array(36).fill(4 * 32 * 32));
});

deviceTest('argmax takes its dim', async (t, device) => {
  const x = ws.tensor(
    [
      [1, 5, 3],
      [4, 2, 6],
    ],
    { device },
  );
  t.deepEqual(await readValues(ws.argmax(x, { dim: 0 })), [1, 0, 1]);
  t.deepEqual(await readValues(ws.argmax(x)), [1, 2]);
});

deviceTest('NaN wins, infinities are values, and a mean of huge values is finite', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    const x = ws.tensor(
      [
        [1, NaN, NaN],
        [-Infinity, -Infinity, -Infinity],
        [Infinity, Infinity, Infinity],
      ],
      { dtype, device },
    );
    for (const [view, dim] of [
      [x, 1],
      [x.transpose().to({ dtype }), 0],
    ]) {
      for (const op of [ws.max, ws.min]) t.deepEqual(await readValues(op(view, { dim })), [NaN, -Infinity, Infinity]);
      for (const op of [ws.argmax, ws.argmin]) t.deepEqual(await readValues(op(view, { dim })), [1, 0, 0]);
    }
    const huge = dtype === 'float16' ? 2 ** 15 : 2 ** 127;
    t.is(await ws.mean(ws.full([1000], huge, { dtype, device })).item(), huge, dtype);
  }
  t.deepEqual(await readValues(ws.mean(ws.empty([0, 2], { device }), { dim: 0 })), [NaN, NaN]);
  t.deepEqual(ws.max(ws.empty([0, 2], { device }), { dim: 1 }).shape, [0]);
});

deviceTest('equal maxima share the gradient', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    const make = (values) => ws.tensor(values, { dtype, device });
    const x = make([
      [1, 3, 3],
      [2, 2, 2],
      [0, NaN, 5],
    ]);
    const gradientOf = (op) => readValues(backward([x], make([6, 6, 6]), () => op(x, { dim: 1 }))[0]);
    t.deepEqual(await gradientOf(ws.max), [0, 3, 3, 2, 2, 2, 0, 6, 0]);
    t.deepEqual(await gradientOf(ws.min), [6, 0, 0, 2, 2, 2, 0, 6, 0]);
    t.deepEqual(await gradientOf(ws.mean), Array(9).fill(2));
  }
});

/** Returns a check of the gradient of sum, max or min. */
function gradientProblem(op, shape, dims, values) {
  const groups = placesAlong(shape, dims);
  const kept = shape.filter((_, dim) => !dims.includes(dim));
  const grads = new Random(2).integers(groups.length, 1, 100);
  const expected = new Float64Array(values.length);
  groups.forEach((places, result) => {
    const picked = REFERENCES[op](places.map((place) => values[place]));
    const takers = op === 'sum' ? places : places.filter((place) => Object.is(values[place], picked));
    for (const place of takers) expected[place] = grads[result] / (op === 'sum' ? 1 : takers.length);
  });
  return async (t, { dtype, device, layout }) => {
    const x = makeTensor(values, { shape, dtype, device, ...layout });
    const [actual] = backward([x], makeTensor(grads, { shape: kept, dtype, device }), () => ws[op](x, { dim: dims }));
    assertClose(t, await readValues(actual), expected, { dtype, label: `${op} of ${dtype} [${shape}] along ${dims}` });
  };
}

deviceTest('gradients of reductions, over random dims, shapes, layouts and dtypes', (t, device) => {
  const arbitraries = {
    op: fc.constantFrom('sum', 'max', 'min'),
    dtype: fc.constantFrom(...FLOAT_DTYPES),
    shape: fc.shuffledSubarray([1, 2, 3, 4, 8, 19], { minLength: 4, maxLength: 4 }),
    dims: fc.shuffledSubarray([0, 1, 2, 3], { minLength: 1 }),
    pool: fc.constantFrom([1, 2, 3, 4, 5, 6, 7, 8], [-Infinity, Infinity], [1, 2, 3, 4, 5, 6, Infinity, NaN]),
    layout: layoutOptions(4),
  };
  const check = (t, { op, shape, dims, pool, ...rest }) => {
    const values = new Random(sizeOf(shape)).integers(sizeOf(shape), 0, pool.length).map((index) => pool[index]);
    return gradientProblem(op, shape, dims, values)(t, { device, ...rest });
  };
  return checkProperty(t, arbitraries, check, { runs: 150 });
});

deviceTest('gradients of reductions reach every element of long, short, odd and padded rows', async (t, device) => {
  const pool = new Random(1).integers(140_000, 1, 40);
  for (const [shape, dims, layout] of [
    ...[2, 3, 4, 7, 8, 19].map((length) => [[2101, length], [1]]),
    [[9, 1001], [1]],
    [[9, 1001], [1], { padding: 7 }],
    [[3, 4101], [1], { padding: 7 }],
    [[2101, 3], [1], { offset: 3 }],
    [[5001], [0], { offset: 3 }],
    [
      [3, 700, 5],
      [0, 2],
    ],
    [[2101, 3], [0]],
    [[1029, 131], [0]],
    [[40, 264], [0]],
    [[7, 19, 33], [1]],
    [
      [5, 7, 131],
      [0, 2],
    ],
    [
      [300, 7, 3],
      [0, 2],
    ],
  ]) {
    for (const op of ['sum', 'max']) {
      const check = gradientProblem(op, shape, dims, pool.slice(0, sizeOf(shape)));
      for (const dtype of sizeOf(shape) > 100_000 ? ['bfloat16'] : FLOAT_DTYPES)
        await check(t, { dtype, device, layout });
    }
  }
});

deviceTest('the gradient of a broadcast factor is a sum of products, in any layouts', (t, device) => {
  const arbitraries = {
    dtype: fc.constantFrom(...FLOAT_DTYPES),
    problem: fc.constantFrom(
      ...[2, 3, 7, 19, 64, 301].map((width) => [[37, 1, width], [2]]),
      ...[8, 36, 37].map((width) => [[50, 1, width], [0]]),
      [[1029, 1, 131], [0]],
      [
        [5, 7, 19],
        [0, 2],
      ],
      [[5, 7, 16], [1]],
    ),
    layouts: fc.array(fc.oneof(fc.constant({}), layoutOptions(3)), { minLength: 2, maxLength: 2 }),
  };
  const check = async (t, { dtype, problem: [shape, dims], layouts }) => {
    const [values, grads] = [1, 2].map((seed) => new Random(seed).integers(sizeOf(shape), -3, 4));
    const [x, grad] = [values, grads].map((all, i) => makeTensor(all, { shape, dtype, device, ...layouts[i] }));
    const factor = ws.zeros(
      shape.map((extent, dim) => (dims.includes(dim) ? 1 : extent)),
      { dtype, device },
    );
    const [actual] = backward([factor], grad, () => ws.mul(x, factor));
    const products = values.map((value, place) => value * grads[place]);
    assertClose(t, await readValues(actual), groupsOf(products, shape, dims).map(REFERENCES.sum), { dtype });
  };
  return checkProperty(t, arbitraries, check, { runs: 100 });
});

deviceTest('the largest of a million values shares its gradient across pieces', async (t, device) => {
  const size = 2 ** 20 + 13;
  const places = [5, 6, 700_001, size - 1];
  for (const dtype of ['bfloat16', 'float32']) {
    const x = ws.zeros([size], { dtype, device });
    for (const place of places) x.slice(0, place, place + 1).fill(3);
    const { value, grad } = ws.parameter(x);
    t.is(await ws.gradients([{ value, grad }], () => ws.max(value)).item(), 3);
    const gradient = await grad.to({ dtype: 'float32' }).read();
    t.deepEqual(
      places.map((place) => gradient[place]),
      [0.25, 0.25, 0.25, 0.25],
    );
    t.is(gradient.filter((share) => share !== 0).length, places.length);
  }
});

deviceTest('bad arguments are named', (t, device) => {
  const x = ws.zeros([2, 3], { device });
  for (const [call, message] of [
    [() => ws.mean(x, { dim: [0, -2] }), /^mean: expected dim .*each once, got \[0, -2\]/],
    [() => ws.sum(x, { dim: [] }), /^sum: expected dim to be one or more .*, got \[\]/],
    [() => ws.sum(x, { dim: [2] }), /^sum: expected each of dim .*, got 2/],
    [() => ws.mean(x, { keepdim: true }), /^mean: unknown option 'keepdim'/],
    [() => ws.max(x, x), /^max: expected options to be a plain object/],
    [() => ws.min(x.slice(1, 0, 0)), /^min: expected the shape of x .*no empty dim.*, got \[2, 0\]/],
    [() => ws.argmax(x, { dim: [0] }), /^argmax: expected dim .*, got \[0\]/],
    [() => ws.argmin(x, { out: ws.zeros([2], { device }) }), /^argmin: expected the dtype of out to be int32/],
  ]) {
    assertInvalid(t, call, message);
  }
});
