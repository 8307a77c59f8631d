import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { backward } from '../helpers/backward.mjs';
import { cpuTest, deviceTest, gpuTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor, readValues } from '../helpers/tensors.mjs';
import { sizeOf } from '../reference/layout.mjs';
import { nearestSources } from '../reference/upsample.mjs';

const CHANNELS_LAST = [0, 2, 3, 1];
const LAYOUTS = [{}, { order: CHANNELS_LAST }, { offset: 1 }, { order: CHANNELS_LAST, offset: 1 }, { step: 2 }];
// Many small planes; doubling; a pyramid's odd sizes; shrinking; one pixel; and sizes at which float32 and exact indices differ.
const CASES = [
  [
    [3, 47, 2, 3],
    [3, 5],
  ],
  [
    [2, 16, 3, 4],
    [6, 8],
  ],
  [
    [1, 3, 5, 20],
    [9, 40],
  ],
  [
    [2, 6, 4, 7],
    [7, 13],
  ],
  [
    [1, 8, 9, 5],
    [4, 16],
  ],
  [
    [3, 4, 1, 1],
    [5, 3],
  ],
  [
    [1, 1, 14, 26],
    [46, 22],
  ],
];

deviceTest('upsampleNearest2d repeats rows and columns as PyTorch does', async (t, device) => {
  const x = ws.tensor([1, 2, 3, 4], { shape: [1, 1, 2, 2], device });
  t.deepEqual(await readValues(ws.upsampleNearest2d(x, { size: 3 })), [1, 1, 2, 1, 1, 2, 3, 3, 4]);
});

for (const dtype of ['float32', 'bfloat16', 'float64', 'uint8']) {
  deviceTest(`upsampleNearest2d copies the nearest ${dtype} in any layout`, async (t, device) => {
    const random = new Random(1);
    for (const [shape, size] of CASES) {
      const values = random.values(sizeOf(shape), dtype);
      const wanted = nearestSources(shape, size).map((source) => values[source]);
      for (const layout of LAYOUTS) {
        const result = ws.upsampleNearest2d(makeTensor(values, { shape, dtype, device, ...layout }), { size });
        t.deepEqual(result.shape, [...shape.slice(0, 2), ...size]);
        // A single pixel is the same in both layouts.
        if (shape[3] > 1) t.is(result.strides[3], layout.order ? shape[1] : 1);
        assertSame(t, await readValues(result), wanted, JSON.stringify({ shape, layout }));
      }
    }
  });
}

for (const dtype of ['float32', 'float16', 'bfloat16', 'float64']) {
  deviceTest(`the ${dtype} gradient of upsampleNearest2d sums over the copies`, async (t, device) => {
    const random = new Random(2);
    for (const [shape, size] of CASES) {
      const sources = nearestSources(shape, size);
      const upstream = random.values(sources.length, dtype);
      const [wanted, scale] = [0, 1].map(() => Array(sizeOf(shape)).fill(0));
      sources.forEach((source, index) => {
        wanted[source] += upstream[index];
        scale[source] += Math.abs(upstream[index]);
      });
      const weights = makeTensor(upstream, { shape: [...shape.slice(0, 2), ...size], dtype, device });
      for (const layout of LAYOUTS.slice(0, 2)) {
        const x = ws.parameter(makeTensor(wanted, { shape, dtype, device, ...layout }));
        ws.gradients([x], () => ws.sum(ws.mul(ws.upsampleNearest2d(x.value, { size }), weights)));
        assertClose(t, await readValues(x.grad), wanted, { dtype, scale, label: JSON.stringify({ shape, layout }) });
      }
    }
  });
}

deviceTest('the gradient of upsampleNearest2d adds to a grad of any dtype and layout', async (t, device) => {
  const shape = [2, 12, 1, 2];
  const values = Array.from({ length: sizeOf(shape) }, (_, index) => index);
  for (const order of [undefined, CHANNELS_LAST]) {
    for (const gradLayout of [{ order }, { order, dtype: 'float64' }, { step: 2 }]) {
      const value = makeTensor(values, { shape, order, device });
      const grad = makeTensor(values, { shape, device, ...gradLayout });
      ws.gradients([{ value, grad }], () => ws.sum(ws.upsampleNearest2d(value, { size: [3, 4] })), {
        accumulate: true,
      });
      assertSame(
        t,
        await readValues(grad),
        values.map((earlier) => earlier + 6),
      );
    }
  }
});

gpuTest('upsampleNearest2d and its gradient reach each of very many planes', async (t, device) => {
  const [planes, side, size] = [70_003, 16, [32, 31]];
  const sources = nearestSources([1, 1, side, side], size);
  const values = new Float32Array(planes * side * side).map((_, at) => at % 1009);
  const x = ws.tensor(values, { shape: [1, planes, side, side], dtype: 'float16', device });
  const y = ws.upsampleNearest2d(x, { size });
  const [gradient] = backward([x], y, () => ws.upsampleNearest2d(x, { size }));
  const [outputs, sums] = [await y.read(), await gradient.read()];
  let wrong = 0;
  for (let plane = 0, at = 0; plane < planes; plane++) {
    for (const source of sources) {
      const value = values[plane * side * side + source];
      if (outputs[at++] !== value) wrong++;
      sums[plane * side * side + source] -= value;
    }
  }
  t.is(wrong, 0);
  t.true(sums.every((rest) => rest === 0));
});

deviceTest('upsampleNearest2d takes an empty batch', async (t, device) => {
  const x = ws.parameter(ws.zeros([0, 3, 2, 2], { device }));
  const loss = ws.gradients([x], () => ws.sum(ws.upsampleNearest2d(x.value, { size: 4 })));
  t.is(await loss.item(), 0);
});

cpuTest('upsampleNearest2d names a bad argument', (t, device) => {
  const resizing = (shape, options) => () => ws.upsampleNearest2d(ws.zeros(shape, { device }), options);
  assertInvalid(t, resizing([3, 2, 2], { size: 4 }), /shape of x .*\[N, C, H, W\]/);
  assertInvalid(t, resizing([1, 1, 0, 2], { size: 4 }), /height and width of x/);
  for (const size of [undefined, 0, 1.5, [4], [4, -1]]) assertInvalid(t, resizing([1, 1, 2, 2], { size }), /size/);
});
