import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor } from '../helpers/tensors.mjs';
import { batchedMatmul } from '../reference/matmul.mjs';

const sizeOf = (shape) => shape.reduce((size, extent) => size * extent, 1);

/** A sum of zeros has either sign, depending on whether the GEMM starts from 0 or from its first term. */
const valuesOf = async (tensor) => (await tensor.read()).map((value) => value + 0);

/** Small integers keep every sum exact. `layouts` are those of a, b, out and the two gradients. */
async function checkProduct(t, { aShape, bShape, device, dtype = 'float32', layouts = [], accumulate = false }) {
  const random = new Random(sizeOf(aShape) + sizeOf(bShape));
  const draw = (shape) => random.integers(sizeOf(shape), -1, 2);
  const make = (values, shape, layout) => makeTensor(values, { shape, dtype, device, ...layouts[layout] });
  const [a, b, bias] = [draw(aShape), draw(bShape), draw(bShape.slice(-1))];
  const { shape, product, backward } = batchedMatmul(a, aShape, b, bShape);
  const [old, upstream] = [draw(shape), draw(shape)];
  const label = JSON.stringify({ aShape, bShape, dtype, layouts, accumulate });
  const parameters = [
    { value: make(a, aShape, 0), grad: make(a, aShape, 3) },
    { value: make(b, bShape, 1), grad: make(b, bShape, 4) },
    { value: make(bias, [bias.length]), grad: make(bias, [bias.length]) },
  ];
  const run = (options) =>
    ws.matmul(parameters[0].value, parameters[1].value, { bias: parameters[2].value, ...options });

  const expected = product.map((sum, at) => sum + bias[at % bias.length] + (accumulate ? old[at] : 0));
  assertSame(t, await valuesOf(run({ out: make(old, shape, 2), accumulate })), expected, label);

  const weigh = ws.differentiable(() => ({
    output: ws.zeros([], { dtype, device }),
    backward: () => [make(upstream, shape, 2)],
  }));
  ws.gradients(parameters, () => weigh(run()), { accumulate });
  for (const [i, grad] of backward(upstream).entries()) {
    const total = grad.map((value, at) => value + (accumulate ? [a, b, bias][i][at] : 0));
    assertSame(t, await valuesOf(parameters[i].grad), total, `gradient ${i} of ${label}`);
  }
}

deviceTest('random broadcasts and layouts, with their gradients', (t, device) => {
  const extent = fc.constantFrom(1, 2, 3, 8);
  const arbitraries = {
    batches: fc.array(fc.tuple(fc.constantFrom(1, 2, 3), fc.constantFrom('a', 'b', 'both')), { maxLength: 3 }),
    extents: fc.tuple(extent, extent, extent),
    dropOnes: fc.boolean(),
    dtype: fc.constantFrom('float64', 'float32', 'float16', 'bfloat16'),
    accumulate: fc.boolean(),
    layouts: fc.tuple(...Array(5).fill(fc.nat())),
  };
  const check = (t, { batches, extents: [m, k, n], dropOnes, layouts, ...sample }) => {
    const [aShape, bShape] = ['a', 'b'].map((name) => {
      const leading = batches.map(([size, owner]) => (owner === name || owner === 'both' ? size : 1));
      while (dropOnes && leading[0] === 1) leading.shift();
      return [...leading, ...(name === 'a' ? [m, k] : [k, n])];
    });
    const ranks = [aShape.length, bShape.length, Math.max(aShape.length, bShape.length), aShape.length, bShape.length];
    const drawn = layouts.map((seed, i) => fc.sample(layoutOptions(ranks[i]), { seed, numRuns: 1 })[0]);
    return checkProduct(t, { ...sample, aShape, bShape, device, layouts: drawn });
  };
  return checkProperty(t, arbitraries, check, { runs: 120 });
});

deviceTest('empty batches and dims give empty results and zero gradients', async (t, device) => {
  // prettier-ignore
  for (const [aShape, bShape] of [
    [[0, 2, 3], [3, 4]], [[0, 2, 3], [1, 3, 4]], [[2, 0, 3], [2, 3, 4]], [[2, 2, 0], [2, 0, 4]], [[2, 3], [2, 3, 0]],
  ]) {
    await checkProduct(t, { aShape, bShape, device });
  }
});

deviceTest('more batches than one launch takes', (t, device) =>
  checkProduct(t, { aShape: [70_000, 1, 2], bShape: [70_000, 2, 1], device }),
);

deviceTest('large heads are multiplied where they lie', async (t, device) => {
  const [batch, heads, width] = [2, 3, 8];
  const time = device === 'cpu' ? 64 : 2048;
  const values = new Random(1).integers(batch * time * heads * width, -2, 3);
  const x = ws.tensor(values, { shape: [batch, time, heads, width], device }).permute([0, 2, 1, 3]);
  const out = ws.empty([batch, heads, time, time], { device });
  ws.resetPeakMemory(device);
  const before = ws.memoryStats(device).allocatedBytes;
  ws.matmul(x, x.transpose(), { out });
  t.is(ws.memoryStats(device).peakBytes, before);
  const lastRows = Array.from(await x.slice(2, -1).read());
  const columns = Array.from(await x.transpose().read());
  const { product } = batchedMatmul(lastRows, [batch, heads, 1, width], columns, [batch, heads, width, time]);
  assertSame(t, await out.slice(2, -1).read(), product);
});

deviceTest("a transposed weight's gradient goes straight into grad", async (t, device) => {
  const weight = ws.parameter(ws.zeros([256, 512], { device }));
  const x = ws.full([2, 512], 3, { device });
  const total = ws.differentiable(() => ({
    output: ws.zeros([], { device }),
    backward: () => [ws.full([2, 256], 1, { device })],
  }));
  ws.resetPeakMemory(device);
  const before = ws.memoryStats(device).allocatedBytes;
  ws.gradients([weight], () => total(ws.matmul(x, weight.value.transpose())));
  t.true(ws.memoryStats(device).peakBytes - before < weight.grad.size);
  assertSame(t, await weight.grad.read(), Array(weight.grad.size).fill(6));
});

/** Each product is 4097, which 16 bits cannot hold, and `addend` brings it down to 1. */
function assertRoundsOnce(t, device, addend) {
  // prettier-ignore
  const sizes = [[16, 16, 16], [17, 24, 40], [128, 64, 128], [16, 8192, 16], [1, 64, 64], [33, 17, 10]];
  if (device !== 'cpu')
    sizes.push(
      [4096, 768, 3072],
      [104, 4096, 1000],
      [20_000, 32, 16],
      [768, 16_384, 768],
      [901, 902, 903],
      [301, 302, 903],
    );
  const wrong = [];
  for (const dtype of ['bfloat16', 'float16', 'float32', 'float64']) {
    const full = (shape, value, turned) =>
      turned ? full(shape.toReversed(), value).transpose() : ws.full(shape, value, { dtype, device });
    for (const [m, k, n] of sizes) {
      for (const turned of ['', 'a', 'b', 'out']) {
        const total = ws.scope(() => {
          const a = full([m, k], 0, turned === 'a');
          a.slice(1, 0, 1).fill(4096);
          a.slice(1, -1).fill(1);
          const options = addend(full([m, n], -4096, turned === 'out'), full([n], -4096));
          const result = ws.matmul(a, full([k, n], 1, turned === 'b'), options);
          return ws.sum(result.to({ dtype: 'float64' })).readSync()[0];
        });
        if (total !== m * n) wrong.push(`${dtype} ${m}×${k}×${n}, turned: ${turned}`);
      }
    }
  }
  t.deepEqual(wrong, []);
}

deviceTest('a bias is added before the product is rounded to 16 bits', (t, device) =>
  assertRoundsOnce(t, device, (out, bias) => ({ out, bias })),
);

deviceTest('so is what out holds', (t, device) => assertRoundsOnce(t, device, (out) => ({ out, accumulate: true })));

deviceTest('each column gets its own bias from the GEMM', async (t, device) => {
  for (const dtype of ['bfloat16', 'float16', 'float32', 'float64'])
    for (const accumulate of [false, true])
      await checkProduct(t, { aShape: [3, 8, 16], bShape: [16, 136], dtype, device, accumulate });
});

deviceTest('leading dims that do not broadcast are named', (t, device) => {
  const [a, b] = [ws.zeros([2, 3, 4], { device }), ws.zeros([5, 4, 3], { device })];
  assertInvalid(t, () => ws.matmul(a, b), /leading dims of b to be ones that broadcast with \[2\], got \[5\]/);
  assertInvalid(t, () => ws.matmul(a, a), /shape of b to be \[\.\.\., 4, N\], got \[2, 3, 4\]/);
  assertInvalid(t, () => ws.matmul(a, ws.zeros([4], { device })), /shape of b to be \[4, N\], got \[4\]/);
});
