import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertRejects, assertSame, summed } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { boundarySize, boundarySizes, checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor, readValues } from '../helpers/tensors.mjs';
import { DTYPES, epsilon, FLOAT_DTYPES, INTEGER_DTYPES } from '../reference/cast.mjs';
import { absolute, argmax, rowsOf, softmax, sum } from '../reference/glue.mjs';
import { sizeOf } from '../reference/layout.mjs';

const floatDType = fc.constantFrom(...FLOAT_DTYPES);
// Partial sums of zero-mean terms grow like a root, so in any order their errors stay near one rounding of Σ|x|.
const SUM_ROUNDINGS = 8;

deviceTest('sum along any dim or all, over random shapes, layouts and dtypes', (t, device) => {
  const arbitraries = {
    dtype: floatDType,
    extents: fc.tuple(boundarySize({ max: 5 }), boundarySize({ min: 0, max: 33 }), boundarySize({ max: 1025 })),
    turn: fc.nat(2),
    layout: layoutOptions(3),
    dim: fc.constantFrom(undefined, 0, 1, 2),
  };
  const check = async (t, { dtype, extents, turn, layout, dim }) => {
    const shape = [...extents.slice(turn), ...extents.slice(0, turn)];
    const values = new Random(sizeOf(shape)).values(sizeOf(shape), dtype);
    const result = ws.sum(makeTensor(values, { shape, dtype, device, ...layout }), { dim });
    t.deepEqual([result.shape, result.dtype], [dim === undefined ? [] : shape.toSpliced(dim, 1), dtype]);
    const tolerance = summed({ dtype, magnitudes: sum(absolute(values), shape, dim), roundings: SUM_ROUNDINGS });
    assertClose(t, await result.read(), sum(values, shape, dim), tolerance);
  };
  return checkProperty(t, arbitraries, check, { runs: 120 });
});

deviceTest('long and wide sums count every element once, in float32 or better', async (t, device) => {
  // Small integers: every partial sum is exact in float32, and far beyond a 16-bit float.
  const random = new Random(1);
  const pool = new Int8Array(1_100_000).map(() => random.integer(1, 8));
  for (const [shape, dim] of [
    [[1_048_579], undefined],
    [[3, 300_001], 1],
    [[300_001, 3], 0],
    [[100_003, 2], 1],
    [[2, 100_003], 0],
    [[1025, 1023], 0],
    [[2, 4099, 65], 1],
    [[70_001, 3, 2], 1],
  ]) {
    const values = pool.subarray(0, sizeOf(shape));
    const expected = sum(values, shape, dim);
    for (const dtype of FLOAT_DTYPES) {
      const x = ws.tensor(values, { shape, dtype, device });
      const outShape = dim === undefined ? [] : shape.toSpliced(dim, 1);
      const out = ws.empty(outShape, { dtype: dtype === 'float64' ? dtype : 'float32', device });
      assertSame(t, await ws.sum(x, { dim, out }).read(), expected, `${dtype} [${shape}] along ${dim}`);
    }
  }
});

deviceTest('a sum gives the same bits every time', async (t, device) => {
  const x = ws.randn([2001, 300], { seed: 1, device });
  for (const dim of [undefined, 0, -1]) {
    const [first, ...others] = await Promise.all([0, 1, 2].map(() => ws.sum(x, { dim }).read()));
    for (const other of others) assertSame(t, other, first);
  }
});

deviceTest('sum accumulates into any view, even one of its input', async (t, device) => {
  const x = ws.tensor([1, 2, 3, 4, 5, 6], { shape: [2, 3], device });
  const storage = ws.full([6], 0.1, { dtype: 'float64', device });
  ws.sum(x, { dim: 0, out: storage.slice(0, 0, 6, 2), accumulate: true });
  t.deepEqual(await readValues(storage), [0.1 + 5, 0.1, 0.1 + 7, 0.1, 0.1 + 9, 0.1]);
  ws.sum(x, { dim: -2, out: x.slice(0, 0, 1).reshape([3]), accumulate: true });
  t.deepEqual(await readValues(x), [6, 9, 12, 4, 5, 6]);
});

deviceTest('a sum of nothing is 0, and infinities and NaN come through', async (t, device) => {
  const [none, out] = [ws.empty([0, 2], { device }), ws.full([2], 3, { device })];
  t.deepEqual(await readValues(ws.sum(none, { dim: 0, out, accumulate: true })), [3, 3]);
  t.deepEqual(await readValues(ws.sum(none, { dim: 0, out })), [0, 0]);
  const x = ws.tensor([1, Infinity, Infinity, -Infinity, NaN, 1], { shape: [3, 2], device });
  t.deepEqual(await readValues(ws.sum(x, { dim: 1 })), [Infinity, NaN, NaN]);
});

async function checkSoftmaxAndArgmax(t, { shape, dtype, device, layout }) {
  const values = new Random(shape.at(-1)).values(sizeOf(shape), dtype, { std: 3 });
  const x = makeTensor(values, { shape, dtype, device, ...layout });
  const [rows, label] = [rowsOf(values, shape.at(-1)), `${dtype} [${shape}]`];
  // Logits lie up to 30 below the largest, and exp multiplies their rounding by that; a row's sum adds about its root.
  const roundings = 2 * 30 + Math.sqrt(shape.at(-1));
  const rtol = epsilon(dtype) / 2 + roundings * epsilon(dtype === 'float64' ? dtype : 'float32');
  const [probabilities, best] = [ws.softmax(x), ws.argmax(x)];
  t.deepEqual([probabilities.shape, probabilities.dtype], [shape, dtype]);
  t.deepEqual([best.shape, best.dtype], [shape.slice(0, -1), 'int32']);
  assertClose(t, await probabilities.read(), rows.flatMap(softmax), { dtype, rtol, label });
  assertSame(t, await best.read(), rows.map(argmax), label);
}

deviceTest('softmax and argmax, with rows of every length next to a boundary', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    const shapes = [...boundarySizes().map((length) => [3, length]), [50_257], [0, 4]];
    for (const shape of shapes) await checkSoftmaxAndArgmax(t, { shape, dtype, device });
  }
  await checkSoftmaxAndArgmax(t, { shape: [70_001, 3], dtype: 'float32', device });
});

deviceTest('softmax and argmax over random shapes and layouts', (t, device) => {
  const shape = fc.tuple(boundarySize({ max: 3 }), boundarySize({ max: 33 }), boundarySize({ max: 257 }));
  const arbitraries = { shape, dtype: floatDType, layout: layoutOptions(3) };
  return checkProperty(t, arbitraries, (t, sample) => checkSoftmaxAndArgmax(t, { ...sample, device }));
});

deviceTest('softmax survives huge and masked logits', async (t, device) => {
  const masked = Array(300).fill(-Infinity);
  for (const dtype of FLOAT_DTYPES) {
    for (const level of [60_000, -60_000]) {
      const x = ws.tensor([...masked, level, level], { dtype, device });
      assertClose(t, await ws.softmax(x).read(), [...masked.map(() => 0), 0.5, 0.5], { dtype });
    }
  }
});

deviceTest('argmax takes the first of equal values, and NaN beats every number', async (t, device) => {
  const rowWith = (background, value, ...places) =>
    Array.from({ length: 3000 }, (_, index) => (places.includes(index) ? value : background));
  const rows = [
    rowWith(0, 1, 31, 32, 2999),
    rowWith(-Infinity),
    rowWith(Infinity, NaN, 700, 1025),
    rowWith(-2, -1, 2999),
  ];
  for (const dtype of FLOAT_DTYPES) {
    t.deepEqual(await readValues(ws.argmax(ws.tensor(rows, { dtype, device }))), [31, 0, 700, 2999], dtype);
  }
});

deviceTest('indexSelect picks rows of any dtype, width and layout', (t, device) => {
  const arbitraries = {
    dtype: fc.constantFrom(...DTYPES),
    indexDType: fc.constantFrom(...INTEGER_DTYPES),
    shape: fc.tuple(fc.integer({ min: 1, max: 20 }), boundarySize({ max: 1025 })),
    count: boundarySize({ min: 0, max: 65 }),
    layout: layoutOptions(2),
    indexLayout: layoutOptions(1),
    outLayout: layoutOptions(2),
  };
  const check = async (t, { dtype, indexDType, shape, count, layout, indexLayout, outLayout }) => {
    const random = new Random(count);
    const [values, picks] = [random.values(sizeOf(shape), dtype), random.integers(count, 0, shape[0])];
    const out = makeTensor(Array(count * shape[1]).fill(0), { shape: [count, shape[1]], dtype, device, ...outLayout });
    const indices = makeTensor(picks, { dtype: indexDType, device, ...indexLayout });
    ws.indexSelect(makeTensor(values, { shape, dtype, device, ...layout }), indices, { out });
    const rows = rowsOf(values, shape[1]);
    assertSame(t, await readValues(out), picks.map((pick) => rows[pick]).flat());
  };
  return checkProperty(t, arbitraries, check, { runs: 100 });
});

deviceTest('indexSelect takes many indices of any shape, and may write over its input', async (t, device) => {
  const x = ws.tensor([10, 11, 12], { device });
  const picks = new Random(1).integers(140_002, 0, 3);
  const picked = ws.indexSelect(x, ws.tensor(picks, { shape: [2, 70_001], dtype: 'int32', device }));
  const expected = picks.map((pick) => 10 + pick);
  t.deepEqual(picked.shape, [2, 70_001]);
  assertSame(t, await picked.read(), expected);
  t.deepEqual(await readValues(ws.indexSelect(x, ws.tensor([2n, 0n, 1n], { device }), { out: x })), [12, 10, 11]);
});

deviceTest('an index out of range is raised at the next read, with its value and position', async (t, device) => {
  const x = ws.zeros([3, 2], { device });
  for (const index of [3n, -1n, 2n ** 32n]) {
    const picked = ws.indexSelect(x, ws.tensor([0n, index], { device }));
    const message = new RegExp(`^indexSelect: .*\\[0, 3\\), got ${index} at position 1`);
    await assertRejects(t, picked.read(), 'ERR_INVALID_ARGUMENT', message);
  }
  const fromNothing = ws.indexSelect(x.slice(0, 0, 0), ws.tensor([0n], { device }));
  await assertRejects(t, fromNothing.read(), 'ERR_INVALID_ARGUMENT', /\[0, 0\), got 0/);
});

deviceTest('bad arguments are named', (t, device) => {
  const [x, integers] = [ws.zeros([2, 3], { device }), ws.zeros([2], { dtype: 'int32', device })];
  for (const [call, message] of [
    [() => ws.sum(x, { dim: 2 }), /^sum: expected dim to be one of the tensor's 2 dims, got 2/],
    [() => ws.sum(x, { axis: 0 }), /^sum: unknown option 'axis'/],
    [() => ws.sum(x, { accumulate: true }), /^sum: accumulate needs an out/],
    [() => ws.sum(x, { dim: 0, out: x }), /^sum: expected the shape of out to be \[3\], got \[2, 3\]/],
    [() => ws.sum(integers), /^sum: expected the dtype of x .*, got 'int32'/],
    [() => ws.softmax(ws.zeros([], { device })), /^softmax: expected the shape of x .*, got \[\]/],
    [() => ws.argmax(x.slice(1, 0, 0)), /^argmax: expected the last dim of x .*, got 0/],
    [() => ws.indexSelect(x, x), /^indexSelect: expected the dtype of indices .*, got 'float32'/],
    [() => ws.indexSelect(x, [0]), /^indexSelect: expected indices to be a Tensor, got \[0\]/],
    [() => ws.indexSelect(x, integers, { out: integers }), /^indexSelect: expected the dtype of out to be float32/],
  ]) {
    assertInvalid(t, call, message);
  }
});
