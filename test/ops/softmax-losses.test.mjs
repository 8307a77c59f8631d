// The sizes and values at which the GPU's kernels for the softmax losses change their ways.
import * as ws from 'warpstep';
import { assertClose } from '../helpers/assertions.mjs';
import { checkClassLoss } from '../helpers/class-loss-cases.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkFocal, focalTolerance } from '../helpers/focal-cases.mjs';
import { castValue, FLOAT_DTYPES } from '../reference/cast.mjs';
import { crossEntropy, softmaxFocal } from '../reference/focal.mjs';

const UNREDUCED = { reduction: 'none' };

for (const dtype of FLOAT_DTYPES) {
  deviceTest(`${dtype}: planes in many tiles, with a thread for each pixel`, async (t, device) => {
    for (const sample of [
      { outer: 2, inner: 18_002, inPlace: true },
      { outer: 3, inner: 6001, offset: 1, options: UNREDUCED },
      { outer: 701, inner: 50, reach: 30 },
    ])
      await checkClassLoss(t, 'softmax', device, { classes: 2, dtype, ...sample });
  });

  deviceTest(`${dtype}: a label may be far below the largest logit`, async (t, device) => {
    for (const [layout, classes, inner] of [
      ['planes', 19, 70],
      ['planes', 150, 33],
      ['rows', 9, 70],
      ['rows', 200, 9],
      ['rows', 2, 70],
      ['rows', 14, 70],
      ['rows', 19, 70],
      ['rows', 22, 70],
    ]) {
      const sample = { layout, classes, inner, dtype, reach: 60 };
      await checkClassLoss(t, 'softmax', device, { ...sample, options: UNREDUCED });
      await checkClassLoss(t, 'crossEntropy', device, { ...sample, options: { ...UNREDUCED, labelSmoothing: 0.1 } });
    }
  });

  deviceTest(`${dtype}: logits may all be huge`, async (t, device) => {
    for (const level of [-3e4, 3e4, ...(dtype === 'float16' ? [] : [-1e30, 65536, 1e9, 3e38])]) {
      for (const classes of [5, 200, 5000]) {
        const logits = Array(classes).fill(castValue(level, dtype));
        await checkFocal(t, 'softmax', device, { logits, labels: [1], classes, dtype, options: { gradOutput: 64 } });
      }
    }
  });

  deviceTest(`${dtype}: soft and smoothed targets on rows of every length`, async (t, device) => {
    const options = { labelSmoothing: 0.1, reduction: 'sum' };
    for (const [classes, inner] of [
      [24, 70],
      [203, 9],
      [1000, 5],
      [5001, 2],
      [20_008, 1],
      // With weights, these split into pieces that one warp could take.
      [16_384, 2],
      [32_000, 1],
    ]) {
      const shape = { layout: 'rows', classes, inner, dtype };
      await checkClassLoss(t, 'crossEntropy', device, { ...shape, options, inPlace: true });
      await checkClassLoss(t, 'crossEntropy', device, { ...shape, options, weighted: true });
      await checkClassLoss(t, 'crossEntropy', device, { ...shape, options, soft: dtype, offset: inner % 2 });
      await checkClassLoss(t, 'softmax', device, { ...shape, options: UNREDUCED, soft: dtype });
    }
  });

  deviceTest(`${dtype}: soft and weighted targets on planes and on few classes, in many tiles`, async (t, device) => {
    const smoothing = { labelSmoothing: 0.1, reduction: 'sum' };
    for (const shape of [
      { classes: 2, inner: 18_001 },
      { classes: 19, inner: 264 },
      { classes: 150, inner: 65 },
      { classes: 600, inner: 21 },
      { classes: 1025, inner: 11 },
      { classes: 2000, inner: 3 },
      { classes: 5, outer: 401, inner: 7 },
      ...[2, 10, 16, 21, 32, 48, 101].map((classes) => ({ layout: 'rows', classes, inner: 135 })),
      { layout: 'rows', classes: 4, inner: 20_001 },
    ]) {
      const sample = { ...shape, dtype };
      await checkClassLoss(t, 'crossEntropy', device, { ...sample, soft: dtype, inPlace: true });
      await checkClassLoss(t, 'crossEntropy', device, { ...sample, options: smoothing, weighted: true, offset: 1 });
      await checkClassLoss(t, 'softmax', device, { ...sample, options: UNREDUCED, soft: 'float32', weighted: true });
    }
  });

  deviceTest(`${dtype}: a confident, masked row keeps its accuracy against soft targets`, async (t, device) => {
    for (const [classes, top] of [
      [67, 66],
      [1000, 500],
      [20_008, 15_001],
    ]) {
      const values = Array(classes).fill(0).fill(-Infinity, 20, 40).with(top, 24);
      const targets = Array(classes).fill(0).with(top, 1);
      const pair = [values, targets].map((data) => ws.tensor(data, { shape: [1, classes], dtype, device }));
      for (const [withGrad, reference] of [
        [ws.crossEntropyWithGrad, crossEntropy],
        [ws.softmaxFocalLossWithGrad, softmaxFocal],
      ]) {
        const { loss, grad } = withGrad(...pair, { gradOutput: 2 ** 20 });
        const expected = reference(values, targets, classes, { soft: true, gradOutput: 2 ** 20 });
        const formula = { range: 24, terms: classes };
        assertClose(t, await loss.read(), expected.loss, focalTolerance(loss.dtype, formula));
        assertClose(t, await grad.read(), expected.grad, focalTolerance(dtype, formula));
      }
    }
  });
}

deviceTest('smoothing keeps the accuracy of a confident row, and is infinite on a masked one', async (t, device) => {
  for (const [classes, dim] of [
    [5, 0],
    [5, 1],
    [200, 1],
    [5000, 1],
  ]) {
    const confident = Array(classes).fill(0).with(3, 24);
    const values = [confident, confident, confident.with(1, -Infinity)].flat();
    const labels = [3, 0, 3];
    const logits = ws
      .tensor(values, { shape: [3, classes], device })
      .transpose(dim, 1)
      .to();
    for (const labelSmoothing of [1e-6, 1]) {
      const options = { ...UNREDUCED, labelSmoothing };
      const targets = ws.tensor(Int32Array.from(labels), { device });
      const { loss, grad } = ws.crossEntropyWithGrad(logits, targets, { ...options, dim });
      const expected = crossEntropy(values, labels, classes, options);
      const tolerance = focalTolerance('float32', { gamma: 0, range: 24, terms: classes });
      assertClose(t, await loss.read(), expected.loss, tolerance);
      assertClose(t, await grad.transpose(dim, 1).read(), expected.grad, { ...tolerance, scale: expected.scale });
    }
  }
});

deviceTest('soft targets on a row that no cluster of blocks can hold', (t, device) =>
  checkClassLoss(t, 'crossEntropy', device, { layout: 'rows', outer: 1, inner: 1, classes: 240_001, soft: 'float32' }),
);
