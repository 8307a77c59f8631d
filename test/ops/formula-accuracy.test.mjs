// The formulas that a GPU works out in ways of its own, over the whole range of each dtype.
import * as ws from 'warpstep';
import { assertClose, assertSame } from '../helpers/assertions.mjs';
import { backward } from '../helpers/backward.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { castValue, decodeFloat, FLOAT_DTYPES, smallestSubnormal } from '../reference/cast.mjs';
import { UNARY } from '../reference/general.mjs';

const NARROW = ['float16', 'bfloat16'];
const everyValueOf = (dtype) => Array.from({ length: 2 ** 16 }, (_, bits) => decodeFloat(bits, dtype));
const overflowing = (value, dtype) => (Number.isFinite(castValue(value, dtype)) ? value : value * Infinity);

/** C's pow, which differs from JavaScript's where the base is ±1. */
const power = (x, y) => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y);

deviceTest('log, tanh, gelu and its gradient are right at every 16-bit value', async (t, device) => {
  for (const dtype of NARROW) {
    const values = everyValueOf(dtype);
    const x = ws.tensor(values, { dtype, device });
    for (const name of ['log', 'tanh'])
      assertClose(t, await ws[name](x).read(), values.map(UNARY[name][0]), { dtype, label: `${name} of ${dtype}` });

    // Below 0, Φ is good only to float32's rounding of 1.
    const finite = values.filter(Number.isFinite);
    const [input, ones] = [ws.tensor(finite, { dtype, device }), ws.full([finite.length], 1, { dtype, device })];
    const atol = finite.map((value) => smallestSubnormal(dtype) + 2 ** -23 * Math.min(Math.abs(value), 9));
    const [valueAt, slopeAt] = UNARY.gelu;
    assertClose(t, await ws.gelu(input).read(), finite.map(valueAt), { dtype, atol, label: `gelu of ${dtype}` });
    const [slopes] = backward([input], ones, (tracked) => ws.gelu(tracked));
    assertClose(t, await slopes.read(), finite.map(slopeAt), { dtype, atol, label: `gelu's slope in ${dtype}` });
  }
});

deviceTest('float64 tanh is right to two ulps at every scale', async (t, device) => {
  const values = Array.from({ length: 4000 }, (_, index) => (-1) ** index * 2 ** (6 - index / 100));
  values.push(1e-310, 1e-200, 1e300);
  const result = ws.tanh(ws.tensor(values, { dtype: 'float64', device }));
  // The reference may be as far out itself.
  assertClose(t, await result.read(), values.map(Math.tanh), { dtype: 'float64', rtol: 4 * 2 ** -52 });
});

deviceTest('float64 gelu and its gradient are right from tail to tail', async (t, device) => {
  const values = [...Array.from({ length: 4001 }, (_, index) => index / 50 - 40), -1e300, 1e300];
  const [x, ones] = [values, values.map(() => 1)].map((all) => ws.tensor(all, { dtype: 'float64', device }));
  const [valueAt, slopeAt] = UNARY.gelu;
  assertClose(t, await ws.gelu(x).read(), values.map(valueAt), {
    dtype: 'float64',
    scale: values.map((value) => 2 * Math.abs(value)),
  });
  const [slopes] = backward([x], ones, (tracked) => ws.gelu(tracked));
  assertClose(t, await slopes.read(), values.map(slopeAt), { dtype: 'float64', scale: 2 });
});

deviceTest('pow is right from the smallest base to the largest', async (t, device) => {
  const scattered = Uint32Array.from({ length: 2 ** 14 }, (_, index) => Math.imul(index, 0x9e3779b1));
  const singles = [
    ...new Float32Array(scattered.buffer),
    ...new Random(1).values(4096, 'float32', { mean: 1, std: 0.3 }),
  ];
  for (const dtype of [...NARROW, 'float32']) {
    const values = dtype === 'float32' ? singles : everyValueOf(dtype).filter((_, bits) => bits % 3 === 0);
    const x = ws.tensor(values, { dtype, device });
    for (const exponent of [1.5, 0.3125, -0.5, -1, -2, -7, 3.75, 4, 7, 9, -20.25, 150]) {
      const expected = values.map((value) => overflowing(power(value, exponent), dtype));
      assertClose(t, await ws.pow(x, exponent).read(), expected, { dtype, label: `${dtype} ** ${exponent}` });
    }
  }
});

deviceTest('pow treats zeros, ones, infinities and NaN as C does', async (t, device) => {
  const values = [0, -0, 1, -1, Infinity, -Infinity, NaN, 1];
  const magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 5, 6.5, 2 ** 23 + 1, 1e30, Infinity, NaN];
  for (const dtype of FLOAT_DTYPES) {
    const x = ws.tensor(values, { dtype, device });
    for (const exponent of magnitudes.flatMap((magnitude) => [magnitude, -magnitude])) {
      const expected = values.map((value) => power(value, exponent));
      assertSame(t, await ws.pow(x, exponent).read(), expected, `${dtype} ** ${exponent}`);
    }
  }
});

deviceTest('the gradient of pow is right for any exponent', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    const values = new Random(2).values(256, dtype, { mean: 1, std: 0.2 });
    const [x, grad] = [ws.tensor(values, { dtype, device }), ws.full([values.length], 0.5, { dtype, device })];
    for (const exponent of [0.5, 1, 1.5, 2, 2.25, 3, 4, -1, 7]) {
      const [slopes] = backward([x], grad, (tracked) => ws.pow(tracked, exponent));
      const expected = values.map((value) => 0.5 * exponent * value ** (exponent - 1));
      assertClose(t, await slopes.read(), expected, { dtype, label: `${dtype} ** ${exponent}` });
    }
  }
});
