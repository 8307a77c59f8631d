import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose, assertRejects } from '../helpers/assertions.mjs';
import { checkClassLoss } from '../helpers/class-loss-cases.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkFocal, FOCAL_SETTINGS, focalVariation, PLACEMENTS, randomFocal } from '../helpers/focal-cases.mjs';
import { boundarySize, checkProperty } from '../helpers/properties.mjs';
import { makeTensor } from '../helpers/tensors.mjs';
import { FLOAT_DTYPES, INTEGER_DTYPES } from '../reference/cast.mjs';

const check = (t, device, sample) => checkFocal(t, 'sigmoid', device, sample);
const checkRandom = (t, device, sample) => check(t, device, randomFocal('sigmoid', sample));

for (const dtype of FLOAT_DTYPES) {
  deviceTest(
    `${dtype}: rows shorter than a vector, whole vectors and ragged, at every placement`,
    async (t, device) => {
      let turn = 0;
      for (const classes of [1, 2, 3, 5, 7, 8, 9, 12, 80, 91]) {
        // Twice through an odd number of placements meets each with both kinds of gamma.
        for (const placement of [...PLACEMENTS, ...PLACEMENTS]) {
          await checkRandom(t, device, { rows: 37, classes, dtype, ...placement, ...focalVariation(turn++) });
        }
      }
    },
  );

  deviceTest(`${dtype}: inputs that span many blocks`, async (t, device) => {
    const shapes = [
      [40001, 1],
      [20001, 2],
      [9001, 5],
      [9001, 3],
      [1501, 80],
      [701, 91],
      [3, 20000],
      [2, 20001],
    ];
    for (const [turn, [rows, classes]] of shapes.entries()) {
      await checkRandom(t, device, {
        rows,
        classes,
        dtype,
        ...PLACEMENTS[turn % PLACEMENTS.length],
        ...focalVariation(turn),
      });
    }
  });

  deviceTest(`${dtype}: tiles of whole samples, of parts of planes and of padded rows`, async (t, device) => {
    const ways = [
      { inPlace: true },
      { options: { gamma: 0.5, ignoreIndex: 1 } },
      { weighted: true, perSample: true, options: { gamma: 1.5 } },
      { perSample: true },
      { perLoss: true, offset: 1, options: { reduction: 'none' } },
    ];
    for (const shape of [
      { outer: 70, classes: 4, inner: 9 },
      { classes: 53, inner: 448 },
      { classes: 1, inner: 256 },
      { classes: 3, inner: 1001 },
      { classes: 700, inner: 6 },
      { classes: 24, inner: 170, layout: 'rows' },
      { classes: 515, inner: 4, layout: 'rows', padding: 2 },
      { classes: 4500, inner: 2, layout: 'rows', padding: 5 },
    ]) {
      for (const way of ways) await checkClassLoss(t, 'sigmoid', device, { ...shape, ...way, dtype });
    }
  });

  deviceTest(`${dtype}: easy and hopeless examples keep their relative accuracy`, async (t, device) => {
    const logits = [-24, -17, -12, -8, -3, -1e-3, -0, 0, 1e-3, 3, 8, 12, 17, 24];
    for (const gamma of [0, 0.5, 2]) {
      for (const label of [0, 1]) {
        const options = { gamma, gradOutput: 1024 };
        const sample = { logits, labels: logits.map(() => label), classes: 1, dtype };
        for (const reduction of ['none', 'sum'])
          await check(t, device, { ...sample, options: { ...options, reduction } });
      }
    }
  });

  deviceTest(`${dtype}: infinite logits give the limits, and a NaN spoils only its own element`, async (t, device) => {
    for (const classes of [3, 8, 11]) {
      const row = (x) => [x, x, ...Array(classes - 2).fill(0.5)];
      const logits = [Infinity, -Infinity, NaN, 1].flatMap(row);
      for (const gamma of [0, 0.5, 2]) {
        for (const reduction of ['none', 'mean'])
          await check(t, device, { logits, labels: [0, 1, 0, 2], classes, dtype, options: { gamma, reduction } });
      }
    }
  });
}

deviceTest('many ignored rows, with labels of every integer dtype', async (t, device) => {
  for (const labelDType of INTEGER_DTYPES.filter((dtype) => dtype !== 'uint8')) {
    for (const classes of [1, 40]) {
      const sample = randomFocal('sigmoid', { rows: classes > 1 ? 150 : 1500, classes, labelDType, dtype: 'float16' });
      await check(t, device, { ...sample, labels: sample.labels.map((label, row) => (row % 5 < 3 ? -2 : label)) });
    }
  }
});

deviceTest('soft targets of each dtype, with the default options', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    for (const soft of [dtype, 'float32'])
      await checkClassLoss(t, 'sigmoid', device, { classes: 7, inner: 91, layout: 'rows', dtype, soft });
  }
});

deviceTest('random shapes, dtypes, offsets and options match the reference', (t, device) =>
  checkProperty(
    t,
    {
      ...FOCAL_SETTINGS,
      shape: fc.oneof(
        fc.record({ rows: boundarySize({ min: 0, max: 2049 }), classes: fc.integer({ min: 1, max: 9 }) }),
        fc.record({ rows: boundarySize({ max: 17 }), classes: boundarySize({ max: 1025 }) }),
      ),
    },
    (t, { shape, ...settings }) => checkRandom(t, device, { ...shape, ...settings }),
    { runs: 150 },
  ),
);

const KNOWN_RESULTS = {
  'a confident mistake in float16 stays finite': {
    dtype: 'float16',
    logits: [[9.390625, -4.234375]],
    labels: [1],
    loss: [7.04186, 1.03207],
    grad: [0.75099, -0.26892],
  },
  'a saturated sigmoid is not clamped': { logits: [[20, -20, 12]], labels: [1], loss: [15, 5, 8.99989] },
  'a saturated sigmoid in float16 is not infinite': {
    dtype: 'float16',
    logits: [[20, -20, 12]],
    labels: [1],
    loss: [15, 5, 8.99989],
  },
  'a gamma below 1 has no NaN at saturation': {
    gamma: 0.5,
    logits: [[-100], [-100], [100], [100]],
    labels: [1, 0, 1, 0],
    loss: [0, 25, 75, 0],
    grad: [0, -0.25, 0.75, 0],
  },
};

for (const [title, { dtype = 'float32', gamma, logits, labels, ...expected }] of Object.entries(KNOWN_RESULTS)) {
  deviceTest(title, async (t, device) => {
    const result = ws.sigmoidFocalLossWithGrad(
      ws.tensor(logits, { dtype, device }),
      ws.tensor(labels, { dtype: 'int64', device }),
      { gamma, reduction: 'none' },
    );
    for (const [label, values] of Object.entries(expected)) {
      // The figures have five decimals.
      assertClose(t, await result[label].read(), values, { dtype: result[label].dtype, atol: 5e-6, label });
    }
  });
}

deviceTest('background has no positive column, and weighs 1 unless it is given a weight', async (t, device) => {
  const logits = ws.zeros([1, 2], { device });
  const background = ws.tensor([2], { dtype: 'int32', device });
  const lossWith = (weight) =>
    ws.sigmoidFocalLoss(logits, background, { weight: ws.tensor(weight, { device }) }).read();
  const twoNegatives = 2 * 0.75 * 0.25 * Math.LN2;
  assertClose(t, await lossWith([3, 5]), [twoNegatives]);
  assertClose(t, await lossWith([3, 5, 7]), [7 * twoNegatives]);
});

deviceTest('countPositives counts the labels in [0, classes) of every integer dtype', async (t, device) => {
  for (const dtype of INTEGER_DTYPES) {
    for (const size of [0, 1, 255, 257, 100_003]) {
      const labels = Int32Array.from({ length: size }, (_, i) => (i % 9) - (dtype === 'uint8' ? 0 : 2));
      const count = ws.countPositives(makeTensor(labels, { dtype, device, offset: size % 4 }), 5);
      t.deepEqual([count.shape, count.dtype], [[], 'float32']);
      t.is(await count.item(), labels.filter((label) => label >= 0 && label < 5).length, `${size} of ${dtype}`);
    }
  }
});

deviceTest('an int64 label is not cut to 32 bits', async (t, device) => {
  const labels = ws.tensor(BigInt64Array.of(2n ** 32n + 1n, 1n - 2n ** 32n, 1n), { device });
  t.is(await ws.countPositives(labels, 2).item(), 1);
  const loss = ws.sigmoidFocalLoss(ws.zeros([3, 2], { device }), labels);
  await assertRejects(t, loss.read(), 'ERR_INVALID_LABEL', /got 4294967297 in row 0/);
});
