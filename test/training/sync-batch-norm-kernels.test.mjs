// The layer against the reference, over the shapes that pick different kernels.
import fc from 'fast-check';
import { BATCH_NORM_SAMPLE, checkLayer, LARGE_LAYOUTS, OFFSETS, SMALL_LAYOUTS } from '../helpers/batch-norm-cases.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkProperty } from '../helpers/properties.mjs';
import { FLOAT_DTYPES } from '../reference/cast.mjs';

/** Two channels of 4096 elements, as one plane, several planes and columns. */
const STATISTICS_LAYOUTS = [{ shape: [1, 2, 4096] }, { shape: [64, 2, 64] }, { shape: [4096, 2] }];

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

// Sums about the first element cancel when that is an outlier. Only these dtypes have a wider one to prevent it.
for (const dtype of ['float32', 'float16', 'bfloat16']) {
  deviceTest(`${dtype}: an outlier as the first element does not spoil the statistics`, async (t, device) => {
    const valueAt = (index, _, random) => (index === 0 ? 30_000 : random.normal());
    for (const layout of STATISTICS_LAYOUTS) await checkLayer(t, device, { ...layout, dtype, valueAt, momentum: 1 });
  });
}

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
