import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkFocal, FOCAL_SETTINGS, focalVariation, PLACEMENTS, randomFocal } from '../helpers/focal-cases.mjs';
import { boundarySize, boundarySizes, checkProperty } from '../helpers/properties.mjs';
import { FLOAT_DTYPES } from '../reference/cast.mjs';

const check = (t, device, sample) => checkFocal(t, 'softmax', device, sample);
const checkRandom = (t, device, sample) => check(t, device, randomFocal('softmax', sample));

/** A row for one lane, for a group of lanes and for a block. */
const ROW_LENGTHS = [3, 200, 1500];

for (const dtype of FLOAT_DTYPES) {
  deviceTest(`${dtype}: rows of up to 1024 classes, at every placement`, async (t, device) => {
    let turn = 0;
    for (const classes of [10, 1000, ...boundarySizes({ max: 1024 })]) {
      for (const placement of PLACEMENTS) {
        const sample = { rows: classes > 200 ? 3 : 11, classes, dtype, probabilities: turn % 13 < 3 };
        await checkRandom(t, device, { ...sample, ...placement, ...focalVariation(turn++) });
      }
    }
  });

  deviceTest(`${dtype}: short rows in several tiles`, async (t, device) => {
    for (const [turn, classes] of [2, 10, 32, 33, 100, 129, 511, 1000].entries()) {
      const sample = { rows: Math.ceil(40_000 / classes) + 1, classes, dtype };
      await checkRandom(t, device, { ...sample, ...PLACEMENTS[turn % PLACEMENTS.length], ...focalVariation(turn) });
    }
  });

  deviceTest(`${dtype}: extreme rows keep their relative accuracy`, async (t, device) => {
    for (const classes of ROW_LENGTHS) {
      const row = (first, rest) => [first, ...Array(classes - 1).fill(rest)];
      for (const gamma of [0, 0.5, 2]) {
        const options = { gamma, reduction: 'none', gradOutput: 1024 };
        const confident = [row(12, 0), row(17, 0), row(24, 0), row(-24, 0)].flat();
        await check(t, device, { logits: confident, labels: [0, 0, 0, 0], classes, dtype, options });
        for (const level of [-1024, 1024]) {
          await check(t, device, { logits: row(level + 8, level), labels: [1], classes, dtype, options });
        }
        const saturated = [row(1000, 0), row(-1000, 0)].flat();
        await check(t, device, { logits: saturated, labels: [0, 0], classes, dtype, options });
      }
    }
  });

  deviceTest(`${dtype}: masked classes work, and a NaN spoils only its own row`, async (t, device) => {
    for (const classes of ROW_LENGTHS) {
      const masked = [...Array(classes - 2).fill(-Infinity), 1, 2];
      const onlyOneLeft = masked.with(-2, -Infinity);
      const logits = [masked, masked, onlyOneLeft, masked.with(0, NaN), masked.with(-1, NaN), masked].flat();
      const last = classes - 1;
      const labels = [last, 0, last, last, last, last - 1];
      for (const gamma of [0, 0.5, 2]) {
        await check(t, device, { logits, labels, classes, dtype, options: { gamma, reduction: 'none' } });
      }
    }
  });

  deviceTest(`${dtype}: probabilities of exactly 0 and 1 give the limits`, async (t, device) => {
    for (const gamma of [0, 0.5, 2]) {
      const options = { gamma, reduction: 'none', input: 'probabilities' };
      await check(t, device, { logits: [1, 0, 0, 0, 0.25, 0.75], labels: [0, 0], classes: 3, dtype, options });
    }
  });
}

deviceTest('random shapes, dtypes, offsets and options match the reference', (t, device) =>
  checkProperty(
    t,
    {
      ...FOCAL_SETTINGS,
      probabilities: fc.boolean(),
      shape: fc.oneof(
        fc.record({ rows: boundarySize({ min: 0, max: 513 }), classes: boundarySize({ max: 33 }) }),
        fc.record({ rows: boundarySize({ max: 9 }), classes: boundarySize({ min: 31, max: 4097 }) }),
      ),
    },
    (t, { shape, ...settings }) => checkRandom(t, device, { ...shape, ...settings }),
    { runs: 120 },
  ),
);

deviceTest('a confident row keeps its small gradient', async (t, device) => {
  const labels = ws.tensor([0], { dtype: 'int64', device });
  const { grad } = ws.softmaxFocalLossWithGrad(ws.tensor([[17, 0]], { device }), labels, { gamma: 0 });
  // The figure has four digits.
  assertClose(t, await grad.read(), [-1.035e-8, 1.035e-8], { atol: 5e-12 });
});

deviceTest('a masked label has an infinite loss and the finite limit of the gradient', async (t, device) => {
  const logits = ws.tensor([[-Infinity, 3, 3]], { device });
  const { loss, grad } = ws.softmaxFocalLossWithGrad(logits, ws.tensor([0], { dtype: 'int32', device }));
  t.is(await loss.item(), Infinity);
  assertClose(t, await grad.read(), [-0.25, 0.125, 0.125]);
});
