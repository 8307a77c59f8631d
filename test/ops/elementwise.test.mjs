import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { boundarySize, boundarySizes, checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { GAP_VALUE, makeTensor, readValues } from '../helpers/tensors.mjs';
import { keepBusy } from '../helpers/work.mjs';
import { castValue, FLOAT_DTYPES, INTEGER_DTYPES } from '../reference/cast.mjs';
import { relu, reluBackward } from '../reference/glue.mjs';
import { broadcast, broadcastShape, sizeOf } from '../reference/layout.mjs';

const ARITHMETIC = { add: (a, b) => a + b, mul: (a, b) => a * b };
const BINARY = { ...ARITHMETIC, reluBackward };

/** Floats within one rounding; integers exactly, with wrap-around. */
async function assertResult(t, result, formula, left, right, label) {
  const { dtype } = result;
  const actual = await readValues(result);
  if (FLOAT_DTYPES.includes(dtype)) {
    const expected = left.map((value, index) => formula(value, right[index]));
    assertClose(t, actual, expected, { dtype, label });
  } else {
    const expected = left.map((value, index) => castValue(formula(BigInt(value), BigInt(right[index])), dtype));
    assertSame(t, actual, expected, label);
  }
}

deviceTest('every op is right in every float dtype, at every size next to a boundary', async (t, device) => {
  const random = new Random(1);
  for (const dtype of FLOAT_DTYPES) {
    for (const size of [...boundarySizes({ min: 0 }), 70_003]) {
      const [left, right] = [random.values(size, dtype), random.values(size, dtype)];
      const [a, b] = [left, right].map((values) => makeTensor(values, { dtype, device }));
      for (const [op, formula] of Object.entries(BINARY)) {
        await assertResult(t, ws[op](a, b), formula, left, right, `${op} of ${size} ${dtype}`);
      }
      assertSame(t, await ws.relu(a).read(), left.map(relu), `relu of ${size} ${dtype}`);
    }
  }
});

deviceTest('add and mul broadcast over random shapes, layouts and dtypes', (t, device) => {
  const operand = fc.record({ layout: layoutOptions(3), repeatedDims: fc.subarray([0, 1, 2]) });
  const arbitraries = {
    op: fc.constantFrom('add', 'mul'),
    dtype: fc.constantFrom(...FLOAT_DTYPES, ...INTEGER_DTYPES),
    extents: fc.tuple(fc.integer({ min: 1, max: 3 }), boundarySize({ min: 0, max: 33 }), boundarySize({ max: 257 })),
    operands: fc.tuple(operand, operand),
    outLayout: fc.option(layoutOptions(3)),
  };
  const check = async (t, { op, dtype, extents, operands, outLayout }) => {
    const random = new Random(sizeOf(extents));
    const [a, b] = operands.map(({ layout, repeatedDims }) => {
      const shape = extents.map((extent, dim) => (repeatedDims.includes(dim) ? 1 : extent));
      const values = random.values(sizeOf(shape), dtype);
      return { shape, values, tensor: makeTensor(values, { shape, dtype, device, ...layout }) };
    });
    const shape = broadcastShape(a.shape, b.shape);
    const options = outLayout && {
      out: makeTensor(Array(sizeOf(shape)).fill(0), { shape, dtype, device, ...outLayout }),
    };
    const result = ws[op](a.tensor, b.tensor, options ?? undefined);
    t.deepEqual([result.shape, result.dtype], [shape, dtype]);
    await assertResult(t, result, ARITHMETIC[op], ...[a, b].map((side) => broadcast(side.values, side.shape, shape)));
  };
  return checkProperty(t, arbitraries, check, { runs: 200 });
});

deviceTest('a missing leading dim broadcasts, on either side', async (t, device) => {
  const [column, row] = [ws.tensor([[10], [20]], { device }), ws.tensor([1, 2, 3], { device })];
  t.deepEqual(await readValues(ws.add(column, row)), [11, 12, 13, 21, 22, 23]);
  t.deepEqual(await readValues(ws.mul(row, column)), [10, 20, 30, 20, 40, 60]);
});

deviceTest('a scalar is a number or a one-element tensor, and is not rounded to the dtype first', async (t, device) => {
  const tiny = ws.tensor([2 ** -20, -(2 ** -10)], { dtype: 'float16', device });
  for (const scale of [2 ** 20, ws.tensor(2 ** 20, { device }), ws.tensor([2 ** 20], { dtype: 'int32', device })]) {
    t.deepEqual(await readValues(ws.mul(tiny, scale)), [1, -1024]);
  }
  t.is(await ws.add(ws.tensor(0.2, { dtype: 'float64', device }), 0.1).item(), 0.2 + 0.1);
  t.deepEqual(await readValues(ws.add(ws.tensor([2n ** 62n + 1n], { device }), 2 ** 40)), [2n ** 62n + 2n ** 40n + 1n]);
  t.deepEqual(await readValues(ws.add(ws.tensor(Uint8Array.of(0, 5), { device }), -1)), [255, 4]);
});

deviceTest('a scalar tensor is read when the op runs', async (t, device) => {
  const [x, scale] = [ws.tensor([1, 2], { dtype: 'float16', device }), ws.zeros([], { device })];
  keepBusy(device).dispose();
  const product = ws.mul(x, scale.fill(3));
  scale.fill(0);
  t.deepEqual(await readValues(product), [3, 6]);
});

deviceTest('a wider out gets what the inputs’ dtype could not hold', async (t, device) => {
  for (const [dtype, wider, value] of [
    ['float16', 'float32', 2047],
    ['bfloat16', 'float32', 255],
    ['float32', 'float64', 2 ** 24 - 1],
    ['int8', 'int32', -127],
  ]) {
    const [x, out] = [ws.full([1027], value, { dtype, device }), ws.empty([1027], { dtype: wider, device })];
    t.is(ws.mul(x, x, { out }), out);
    assertSame(t, await out.read(), Array(1027).fill(value * value), dtype);
  }
});

deviceTest('out may be an input, overlap one, or have gaps', async (t, device) => {
  const size = 50_001;
  const counting = Array.from({ length: size }, (_, index) => index);
  for (const [change, expected] of [
    [(x) => ws.add(x, x, { out: x }), (value) => 2 * value],
    [(x) => ws.add(x.slice(0, 0, -1), 0, { out: x.slice(0, 1) }), (value) => Math.max(value - 1, 0)],
    [(x) => ws.mul(x, x.slice(0, 2, 3), { out: x }), (value) => 2 * value],
    [(x) => ws.relu(ws.mul(x, -1, { out: x }), { out: x }), () => 0],
    [(x) => ws.reluBackward(ws.full([size], 3, { device }), x, { out: x }), (value) => (value > 0 ? 3 : 0)],
    [
      (x) => ws.relu(ws.full([(size + 1) / 2], GAP_VALUE, { device }), { out: x.slice(0, 0, size, 2) }),
      (value) => (value % 2 ? value : GAP_VALUE),
    ],
  ]) {
    const x = ws.tensor(counting, { device });
    change(x);
    assertClose(t, await x.read(), counting.map(expected), { rtol: 0, label: String(change) });
  }
});

deviceTest('relu keeps NaN, and its backward blocks even a non-finite gradient', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    const make = (values) => ws.tensor(values, { dtype, device });
    assertSame(t, await ws.relu(make([NaN, -Infinity, Infinity])).read(), [NaN, 0, Infinity], dtype);
    const gradient = ws.reluBackward(make([NaN, Infinity, Infinity]), make([0, 0, 1]));
    assertSame(t, await gradient.read(), [0, 0, Infinity], dtype);
  }
});

deviceTest('bad arguments are named, and out stays as it was', async (t, device) => {
  const of = (dtype, shape = [2, 3]) => ws.zeros(shape, { dtype, device });
  const [x, out] = [of('float32'), ws.full([2, 3], 5, { device })];
  for (const [call, message] of [
    [() => ws.add(x, of('float32', [2]), { out }), /^add: expected the shape of b .*\[2, 3\], got \[2\]/],
    [() => ws.add(x, of('int32'), { out }), /^add: expected the dtype of b to be float64 or .*, got 'int32'/],
    [() => ws.add(1, x), /^add: expected a to be a Tensor, got 1/],
    [() => ws.add(x, '1', { out }), /^add: expected b to be a number, got '1'/],
    [() => ws.add(x, 1, { output: out }), /^add: unknown option 'output'/],
    [() => ws.mul(of('int32'), 0.5), /^mul: expected b to be an integer, got 0.5/],
    [() => ws.mul(of('bool'), 1), /^mul: expected the dtype of a .*, got 'bool'/],
    [() => ws.mul(x, 2, { out: of('float16') }), /^mul: expected the dtype of out .*, got 'float16'/],
    [() => ws.mul(x, 2, { out: out.transpose() }), /^mul: expected the shape of out to be \[2, 3\], got \[3, 2\]/],
    [() => ws.relu(x, { out: out.slice(0, 1).expand([2, 3]) }), /^relu: expected out to hold each element once/],
    [() => ws.relu(of('int8')), /^relu: expected the dtype of x/],
    [() => ws.reluBackward(x, of('float32', [3]), { out }), /^reluBackward: expected the shape of output/],
  ]) {
    assertInvalid(t, call, message);
  }
  assertSame(t, await out.read(), Array(6).fill(5));
});
