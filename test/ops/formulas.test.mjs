// The elementwise ops' values, dtypes and gradients. elementwise.test.mjs covers scalars and `out`.
import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame, toleranceFor } from '../helpers/assertions.mjs';
import { backward } from '../helpers/backward.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor, readValues } from '../helpers/tensors.mjs';
import { castValue, FLOAT_DTYPES, INTEGER_DTYPES } from '../reference/cast.mjs';
import { BINARY, COMPARISONS, UNARY } from '../reference/general.mjs';
import { broadcast, broadcastShape, sizeOf } from '../reference/layout.mjs';

const unaryOp = (name) => (name === 'geluTanh' ? (x) => ws.gelu(x, { approximate: 'tanh' }) : (x) => ws[name](x));
/** Whole packs and a ragged last one, each longer than a block's share. */
const SIZES = [2056, 2051];

deviceTest('each unary op and its gradient are right in every float dtype', async (t, device) => {
  const random = new Random(1);
  for (const dtype of FLOAT_DTYPES) {
    const [signed, grads] = [2, 1].map((std) => random.values(SIZES[0], dtype, { std }));
    for (const [name, [valueAt, slopeAt]] of Object.entries(UNARY)) {
      const values = name === 'log' || name === 'sqrt' ? signed.map(Math.abs) : signed;
      const [expected, slopes] = [values.map(valueAt), values.map((x, index) => slopeAt(x) * grads[index])];
      // GELU's 1 + erf cancels below 0, as do the slopes that take a difference from 1.
      const scale = name.startsWith('gelu') ? values.map(Math.abs) : 0;
      const slopeScale = /^(gelu|silu|sigmoid|tanh)/.test(name) ? grads.map((grad) => 2 * Math.abs(grad)) : 0;
      for (const size of SIZES) {
        const [x, grad] = [values, grads].map((all) => ws.tensor(all.slice(0, size), { dtype, device }));
        const label = `${name} of ${size} ${dtype}`;
        assertClose(t, await unaryOp(name)(x).read(), expected.slice(0, size), { dtype, scale, label });
        // A slope that is worked out from the rounded result carries that rounding too.
        const tolerance = {
          dtype,
          rtol: 2 * toleranceFor(dtype).rtol,
          scale: slopeScale,
          label: `gradient of ${label}`,
        };
        assertClose(t, await backward([x], grad, unaryOp(name))[0].read(), slopes.slice(0, size), tolerance);
      }
    }
  }
});

deviceTest('an out at any address gets the same bits, and nothing beside it changes', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    const x = makeTensor(new Random(4).values(SIZES[1], dtype, { mean: 1 }), { dtype, device, offset: 3 });
    const calls = ['log', 'tanh', 'gelu', 'exp'].map((name) => (options) => ws[name](x, options));
    for (const call of [...calls, (options) => ws.pow(x, 1.5, options)]) {
      const expected = await readValues(call());
      // These allow packs of 8, of 4 and of 1.
      for (const offset of [8, 4, 1]) {
        const all = ws.full([x.size + 2 * offset], 7, { dtype, device });
        call({ out: all.slice(0, offset, -offset) });
        const margin = Array(offset).fill(7);
        assertSame(t, await all.read(), [...margin, ...expected, ...margin], `${dtype} at ${offset}`);
      }
    }
  }
});

deviceTest('infinities, NaN and extremes come out as in PyTorch', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    const x = ws.tensor([NaN, -Infinity, Infinity, -0, -1000, 1000], { dtype, device });
    for (const [result, expected] of [
      [ws.exp(x), [NaN, 0, Infinity, 1, 0, Infinity]],
      [ws.sigmoid(x), [NaN, 0, 1, 0.5, 0, 1]],
      [ws.tanh(x), [NaN, -1, 1, -0, -1, 1]],
      [ws.abs(x), [NaN, Infinity, Infinity, 0, 1000, 1000]],
      [ws.neg(x), [NaN, Infinity, -Infinity, 0, 1000, -1000]],
      [ws.div(x, 0), [NaN, -Infinity, Infinity, NaN, -Infinity, Infinity]],
      [ws.maximum(x, 1), [NaN, 1, Infinity, 1, 1, 1000]],
      [ws.minimum(x, NaN), Array(6).fill(NaN)],
      [ws.clamp(x, { min: -1, max: 2 }), [NaN, -1, 2, -0, -1, 2]],
      [ws.clamp(x, { max: 2 }), [NaN, -Infinity, 2, -0, -1000, 2]],
      [ws.pow(x, 0), Array(6).fill(1)],
      [ws.notEqual(x, x), [1, 0, 0, 0, 0, 0]],
      [ws.greaterEqual(x, 0), [0, 0, 1, 1, 0, 1]],
      ...['silu', 'gelu', 'geluTanh'].map((name) => [unaryOp(name)(x.slice(0, 4)), [-0, 1000]]),
    ]) {
      assertSame(t, await result.read(), expected, dtype);
    }
  }
});

deviceTest('pow takes any exponent', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    const values = new Random(2).values(64, dtype, { mean: 2 });
    for (const exponent of [1, 2, 3, 4, -1, 0.5]) {
      const result = ws.pow(ws.tensor(values, { dtype, device }), exponent);
      assertClose(
        t,
        await result.read(),
        values.map((x) => x ** exponent),
        { dtype, label: `${dtype} ** ${exponent}` },
      );
    }
  }
});

deviceTest('gradients at kinks and ties are PyTorch’s', async (t, device) => {
  const [x, other, grad] = [
    [-1, 0, 1],
    [0, 0, NaN],
    [4, 4, 4],
  ].map((values) => ws.tensor(values, { device }));
  for (const [fn, ...expected] of [
    [(a) => ws.abs(a), [-4, 0, 4]],
    [(a) => ws.relu(a), [0, 0, 4]],
    [(a) => ws.clamp(a, { min: 0, max: 1 }), [0, 4, 4]],
    [(a) => ws.pow(a, 0), [0, 0, 0]],
    [(a, b) => ws.maximum(a, b), [0, 2, 4], [4, 2, 4]],
    [(a, b) => ws.minimum(a, b), [4, 2, 4], [0, 2, 4]],
    [(a, b) => ws.where(ws.less(a, 1), b, a), [0, 0, 4], [4, 4, 0]],
  ]) {
    const gradients = backward([x, other].slice(0, expected.length), grad, fn);
    t.deepEqual(await Promise.all(gradients.map(readValues)), expected, String(fn));
  }
});

const widerOf = (a, b) => (a === b ? a : [a, b].includes('float64') ? 'float64' : 'float32');

deviceTest('binary ops and where broadcast over random shapes, layouts and pairs of dtypes', (t, device) => {
  const operand = fc.record({
    dtype: fc.constantFrom('bfloat16', 'bfloat16', 'bfloat16', ...FLOAT_DTYPES),
    layout: fc.oneof(fc.constant({}), fc.constant({}), fc.constant({ padding: 8 }), layoutOptions(3)),
    repeatedDims: fc.subarray([0, 1, 2], { maxLength: 2 }),
  });
  const arbitraries = {
    op: fc.constantFrom(...Object.keys(BINARY), 'less', 'greaterEqual', 'where', 'where'),
    extents: fc.tuple(fc.constantFrom(2, 3), fc.constantFrom(2, 5, 21), fc.constantFrom(3, 8, 36, 64)),
    operands: fc.tuple(operand, operand, operand),
  };
  const check = async (t, { op, extents, operands }) => {
    const random = new Random(sizeOf(extents));
    const sides = operands.slice(0, op === 'where' ? 3 : 2).map(({ dtype: own, layout, repeatedDims }, index) => {
      const [shape, dtype] = [
        extents.map((extent, dim) => (repeatedDims.includes(dim) ? 1 : extent)),
        index === 2 ? 'bool' : own,
      ];
      const values = random.values(sizeOf(shape), dtype);
      return { shape, values, tensor: makeTensor(values, { shape, dtype, device, ...layout }) };
    });
    const shape = sides.map((side) => side.shape).reduce((a, b) => broadcastShape(a, b));
    const [left, right, mask] = sides.map((side) => broadcast(side.values, side.shape, shape));
    const [a, b, condition] = sides.map(({ tensor }) => tensor);
    const result = condition ? ws.where(condition, a, b) : ws[op](a, b);
    const dtype = widerOf(a.dtype, b.dtype);
    t.deepEqual([result.shape, result.dtype], [shape, op in COMPARISONS ? 'bool' : dtype]);
    const formula = BINARY[op] ?? COMPARISONS[op] ?? ((x, y, index) => (mask[index] ? x : y));
    const expected = left.map((x, index) =>
      Number(condition ? formula(x, right[index], index) : formula(x, right[index])),
    );
    assertClose(t, await result.read(), expected, { dtype });
  };
  return checkProperty(t, arbitraries, check, { runs: 250 });
});

deviceTest('large tensors with a tail, a long broadcast row or two layouts are right throughout', async (t, device) => {
  const [rows, columns] = [1025, 1027];
  const values = Int8Array.from({ length: rows * columns }, (_, index) => index % 101);
  for (const dtype of ['bfloat16', 'float32']) {
    const make = (shape) => ws.tensor(values.subarray(0, sizeOf(shape)), { shape, dtype, device });
    const x = make([rows, columns]);
    for (const [b, valueAt] of [
      [x, (index) => values[index]],
      [make([columns]), (index) => values[index % columns]],
      [make([rows, 1]), (index) => values[Math.floor(index / columns)]],
      [make([columns, rows]).transpose(), (index) => values[(index % columns) * rows + Math.floor(index / columns)]],
    ]) {
      assertSame(
        t,
        await ws.sub(x, b).read(),
        values.map((value, index) => value - valueAt(index)),
        dtype,
      );
    }
  }
});

deviceTest('NCHW and channels-last operands mix, in place too', async (t, device) => {
  const [NCHW, NHWC] = [{ offset: 1 }, { order: [0, 2, 3, 1], padding: 3 }];
  // The channels fill tiles of 32, 48, 64 and 80 rows, or leave the last one ragged.
  for (const [dtype, channels] of [
    ['bfloat16', 40],
    ['float16', 131],
    ['float32', 64],
    ['float64', 77],
    ['int32', 25],
  ]) {
    const shape = [2, channels, 5, 7];
    const [left, right, chosen] = [101, 103, 2].map((period) =>
      Array.from({ length: sizeOf(shape) }, (_, index) => (index % 251) % period),
    );
    const differences = left.map((value, index) => value - right[index]);
    for (const [own, other] of [
      [NCHW, NHWC],
      [NHWC, NCHW],
    ]) {
      const make = (values, layout, more) => makeTensor(values, { shape, dtype, device, ...layout, ...more });
      const [a, b, mask] = [make(left, own), make(right, other), make(chosen, own, { dtype: 'bool' })];
      const label = `${channels} channels of ${dtype}`;
      const picked = chosen.map((isChosen, index) => (isChosen ? right : left)[index]);
      assertSame(t, await ws.where(mask, b, make(left, other)).read(), picked, label);
      const isLess = differences.map((difference) => Number(difference < 0));
      assertSame(t, await ws.less(a, b).read(), isLess, label);
      assertSame(t, await ws.sub(a, b, { out: a }).read(), differences, label);
      assertSame(t, await ws.abs(b, { out: a }).read(), right, label);
    }
  }
});

deviceTest('a column broadcasts over rows that end anywhere in a pack', async (t, device) => {
  for (const dtype of ['bfloat16', 'float32']) {
    for (const width of [3, 5, 7, 9, 14, 99]) {
      const values = Array.from({ length: 25 * width }, (_, index) => index % 101);
      const x = ws.tensor(values, { shape: [25, width], dtype, device });
      const column = ws.tensor(values.slice(0, 25), { shape: [25, 1], dtype, device });
      const expected = values.map((value, index) => value - Math.floor(index / width));
      assertSame(t, await ws.sub(x, column).read(), expected, `${width} ${dtype}`);
    }
  }
});

deviceTest('results keep the layout of the input that is not broadcast', (t, device) => {
  const x = ws.zeros([2, 4, 5, 3], { device }).permute([0, 3, 1, 2]);
  const bias = ws.zeros([3, 1, 1], { device });
  for (const result of [ws.exp(x), ws.add(x, bias), ws.mul(bias, x), ws.less(x, 0), ws.where(ws.less(bias, 0), 0, x)])
    t.deepEqual(result.strides, x.strides);
});

deviceTest('integers are exact, and wrap', async (t, device) => {
  const formulas = {
    sub: (a, b) => a - b,
    maximum: (a, b) => (a > b ? a : b),
    minimum: (a, b) => (a < b ? a : b),
    neg: (a) => -a,
    abs: (a) => (a < 0 ? -a : a),
  };
  for (const dtype of INTEGER_DTYPES) {
    const random = new Random(3);
    const [left, right] = [random.values(1100, dtype), random.values(1100, dtype)];
    const [a, b] = [left, right].map((values) => makeTensor(values, { dtype, device }));
    for (const [op, formula] of Object.entries(formulas)) {
      const expected = left.map((x, index) => castValue(formula(BigInt(x), BigInt(right[index])), dtype));
      assertSame(t, await readValues(formula.length === 1 ? ws[op](a) : ws[op](a, b)), expected, `${op} of ${dtype}`);
    }
    t.deepEqual(await readValues(ws.where(ws.greater(a, b), a, b)), await readValues(ws.maximum(a, b)));
  }
});

deviceTest('comparisons take integers, bools and numbers of any kind', async (t, device) => {
  const values = [-1, 0, 1, 2];
  for (const dtype of ['int32', 'float16', 'float64']) {
    for (const [op, formula] of Object.entries(COMPARISONS)) {
      for (const b of [1, 0.5, Infinity, NaN])
        t.deepEqual(
          await readValues(ws[op](ws.tensor(values, { dtype, device }), b)),
          values.map((a) => Number(formula(a, b))),
        );
    }
  }
  const large = ws.tensor([2n ** 60n, 2n ** 60n + 1n], { device });
  const isFirst = ws.equal(large, large.slice(0, 0, 1));
  t.deepEqual(await readValues(isFirst), [1, 0]);
  t.deepEqual(await readValues(ws.equal(isFirst, isFirst.slice(0, 1))), [0, 1]);
  t.deepEqual(await readValues(ws.equal(ws.tensor([255], { dtype: 'uint8', device }), -1)), [0]);
  for (const dtype of FLOAT_DTYPES) t.is(await ws.equal(ws.tensor(0.1, { dtype, device }), 0.1).item(), 1, dtype);
});

deviceTest('numbers and single elements do not widen a result', async (t, device) => {
  const [x, scale] = [ws.tensor([1, 2], { dtype: 'float16', device }), ws.tensor(3, { dtype: 'float64', device })];
  const mask = ws.less(x, 2);
  for (const [result, dtype, expected] of [
    [ws.div(x, scale), 'float16', [1 / 3, 2 / 3]],
    [ws.where(mask, scale, x), 'float16', [3, 2]],
    [ws.where(mask, x, -Infinity), 'float16', [1, -Infinity]],
    [ws.where(mask, 0.5, 4), 'float32', [0.5, 4]],
  ]) {
    t.is(result.dtype, dtype);
    assertClose(t, await result.read(), expected, { dtype });
  }
});

deviceTest('the gradient of a float32 scale does not overflow in a float16 product', async (t, device) => {
  const x = ws.full([2], 1000, { dtype: 'float16', device });
  t.is(await backward([ws.tensor(1, { device })], x, (scale) => ws.mul(x, scale))[0].item(), 2e6);
});

deviceTest('bad arguments are named', (t, device) => {
  const [x, integers, mask] = ['float32', 'int32', 'bool'].map((dtype) => ws.zeros([2, 3], { dtype, device }));
  for (const [call, message] of [
    [() => ws.exp(integers), /^exp: expected the dtype of x .*, got 'int32'/],
    [() => ws.div(integers, 2), /^div: expected the dtype of a .*, got 'int32'/],
    [() => ws.sub(integers, x), /^sub: expected the dtype of b to be int32, got 'float32'/],
    [() => ws.less(x, 0, { out: x }), /^less: expected the dtype of out to be bool, got 'float32'/],
    [() => ws.where(x, x, x), /^where: expected the dtype of condition to be bool, got 'float32'/],
    [() => ws.where(mask, x, x.transpose()), /^where: expected the shape of b .*\[2, 3\], got \[3, 2\]/],
    [() => ws.where(mask, integers, 0.5), /^where: expected b to be an integer, got 0.5/],
    [() => ws.gelu(x, { approximate: true }), /^gelu: expected approximate to be one of 'none', 'tanh', got true/],
    [() => ws.pow(x, x), /^pow: expected exponent to be a number/],
    [() => ws.clamp(x, {}), /^clamp: expected min or max/],
    [() => ws.clamp(x, { min: 1, max: 0 }), /^clamp: expected max to be at least min, 1, got 0/],
    [() => ws.clamp(x, 0, 1), /^clamp: expected at most 2 arguments/],
  ]) {
    assertInvalid(t, call, message);
  }
});
