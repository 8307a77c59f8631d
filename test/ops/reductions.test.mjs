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
    ].map((rows) => [rows, 1]),
    ...[
      [5001, 36],
      [401, 720],
      [9001, 8],
      [40_001, 3],
      [3, 4104],
      [700, 131],
    ].map((columns) => [columns, 0]),
    [[5, 300, 12], 1],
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
