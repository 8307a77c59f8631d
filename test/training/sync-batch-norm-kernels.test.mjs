// The layer against the reference, over the shapes that pick different kernels.
import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose } from '../helpers/assertions.mjs';
import {
  BATCH_NORM_SAMPLE,
  checkLayer,
  LARGE_LAYOUTS,
  OFFSETS,
  RESIDENT_LAYOUTS,
  SMALL_LAYOUTS,
} from '../helpers/batch-norm-cases.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { wideOf } from '../helpers/kernels.mjs';
import { checkProperty } from '../helpers/properties.mjs';
import { castValues, FLOAT_DTYPES } from '../reference/cast.mjs';

/** Channels of about 4096 elements, as one plane, several planes, columns, and planes that share packs. */
const STATISTICS_LAYOUTS = [
  { shape: [1, 2, 4096] },
  { shape: [64, 2, 64] },
  { shape: [4096, 2] },
  { shape: [90, 4, 50] },
];

for (const [dtypeIndex, dtype] of FLOAT_DTYPES.entries()) {
  deviceTest(`${dtype}: planes and columns at every offset, with and without ReLU`, async (t, device) => {
    for (const layout of SMALL_LAYOUTS) {
      for (const offsets of OFFSETS) {
        for (const activation of [undefined, 'relu']) {
          await checkLayer(t, device, { ...layout, dtype, offsets, activation });
        }
      }
    }
  });

  deviceTest(`${dtype}: inputs that span many blocks`, async (t, device) => {
    for (const [index, layout] of LARGE_LAYOUTS.entries()) {
      const turn = index + dtypeIndex;
      const [offsets, activation] = [OFFSETS[turn % 2 ? 0 : turn % 3], turn % 4 < 2 ? 'relu' : undefined];
      await checkLayer(t, device, { ...layout, dtype, offsets, activation });
    }
  });

  deviceTest(`${dtype}: channels that stay on the chip`, async (t, device) => {
    for (const [index, layout] of RESIDENT_LAYOUTS.entries())
      await checkLayer(t, device, { ...layout, dtype, activation: (index + dtypeIndex) % 2 ? 'relu' : undefined });
  });

  deviceTest(`${dtype}: data far from 0 keeps its variance`, async (t, device) => {
    const centre = { float64: 1e8, float32: 1e5, float16: 1000, bfloat16: 100 }[dtype];
    const valueAt = (_, channel, random) => random.normal(channel === 0 ? centre : -centre);
    for (const layout of STATISTICS_LAYOUTS) await checkLayer(t, device, { ...layout, dtype, valueAt, momentum: 1 });
  });

  deviceTest(`${dtype}: a constant channel normalises to its bias`, async (t, device) => {
    for (const layout of STATISTICS_LAYOUTS) {
      await checkLayer(t, device, { ...layout, dtype, valueAt: (_, channel) => 100.1 * channel, momentum: 1 });
    }
  });
}

/** The mean and unbiased variance that a layer finds in channel 0, which holds `rest` but for one `outlier` at `place`. */
function statisticsWithOutlier(device, { shape, dtype, rest, outlier, place }) {
  return ws.scope(() => {
    const x = ws.empty(shape, { dtype, device }).fill(rest);
    x.reshape([-1])
      .slice(0, place, place + 1)
      .fill(outlier);
    const layer = new ws.SyncBatchNorm(shape[1], { momentum: 1, dtype: wideOf(dtype), device });
    layer.forward(x);
    return [layer.runningMean, layer.runningVar].map((statistic) => statistic.readSync()[0]);
  });
}

for (const dtype of FLOAT_DTYPES) {
  deviceTest(`${dtype}: an outlier as the first element does not spoil the statistics`, async (t, device) => {
    const valueAt = (index, _, random) => (index === 0 ? 30_000 : random.normal());
    for (const layout of STATISTICS_LAYOUTS) await checkLayer(t, device, { ...layout, dtype, valueAt, momentum: 1 });
  });

  // Equal values round the same way every time, so errors add up instead of cancelling.
  deviceTest(`${dtype}: one outlier among millions of equal values keeps the variance`, (t, device) => {
    // On a GPU, enough that each thread sums a long run.
    const size = device === 'cpu' ? 2 ** 21 : 2 ** 28;
    const [rest, outlier] = castValues([0.3, 31_415.926], dtype);
    const rtol = { float64: device === 'cpu' ? 1e-10 : 1e-12, float32: 2e-5 }[dtype] ?? 5e-5;
    for (const inner of [1, 7, 4095, 4096]) {
      const shape = [Math.floor(size / 2 / inner), 2, inner];
      const count = shape[0] * inner;
      const expected = [rest + (outlier - rest) / count, (outlier - rest) ** 2 / count];
      for (const place of [0, inner > 8 ? 8 : 2 * inner]) {
        const actual = statisticsWithOutlier(device, { shape, dtype, rest, outlier, place });
        assertClose(t, actual, expected, { rtol, atol: 0, label: `[${shape}] with the outlier at ${place}` });
      }
    }
  });

  deviceTest(`${dtype}: an infinite value stays out of the running statistics wherever it is`, (t, device) => {
    for (const shape of [
      [8, 2, 4],
      [64, 2, 100],
      [2, 2, 2 ** 16],
      [2 ** 18, 2, 2],
    ]) {
      for (const place of [0, 1]) {
        const sample = { shape, dtype, rest: 1, outlier: Infinity, place };
        t.deepEqual(statisticsWithOutlier(device, sample), [0, 1], `[${shape}] at ${place}`);
      }
    }
  });
}

for (const dtype of ['float32', 'bfloat16']) {
  deviceTest(`${dtype}: a value whose square overflows float32 keeps the variance`, (t, device) => {
    const [outlier] = castValues([1e20], dtype);
    for (const shape of [
      [64, 2, 4],
      [4, 2, 4096],
      [4, 2, 4097],
      [64, 2, 100],
      [16384, 2, 1],
    ]) {
      const count = shape[0] * shape[2];
      for (const place of [0, 2]) {
        const actual = statisticsWithOutlier(device, { shape, dtype, rest: 0, outlier, place });
        assertClose(t, actual, [outlier / count, outlier ** 2 / count], { label: `[${shape}] at ${place}` });
      }
    }
  });
}

deviceTest('in evaluation, the input gradient ignores an infinite input', (t, device) => {
  for (const rows of [3, 3 * 4096]) {
    for (const [activation, expected] of [
      [undefined, [1, 1, 1]],
      ['relu', [1, 1, 0]],
    ]) {
      const layer = new ws.SyncBatchNorm(1, { eps: 1e-30, activation, device });
      layer.training = false;
      const values = Float32Array.from({ length: rows }, (_, row) => [1, Infinity, -Infinity][row % 3]);
      const { saved } = layer.forward(ws.tensor(values, { shape: [rows, 1], device }));
      const inputGrad = layer.backward(ws.full([rows, 1], 1, { device }), saved);
      t.deepEqual([...inputGrad.readSync().slice(-3)], expected);
    }
  }
});

deviceTest('random shapes, dtypes, offsets and options match the reference', (t, device) =>
  checkProperty(
    t,
    {
      ...BATCH_NORM_SAMPLE,
      training: fc.constantFrom(true, true, false),
      activation: fc.constantFrom(undefined, 'relu'),
      momentum: fc.constantFrom(0, 0.1, 1),
      eps: fc.constantFrom(1e-5, 0.1),
    },
    (t, sample) => checkLayer(t, device, sample),
    { runs: 150 },
  ),
);
