// On a GPU a block or a cluster of blocks takes each of these rows, and keeps as much as fits in shared memory.
import { deviceTest } from '../helpers/devices.mjs';
import { checkFocal, focalVariation, PLACEMENTS, randomFocal } from '../helpers/focal-cases.mjs';
import { bytesPerElement, FLOAT_DTYPES } from '../reference/cast.mjs';

const checkRandom = (t, device, sample) => checkFocal(t, 'softmax', device, randomFocal('softmax', sample));

for (const [dtypeIndex, dtype] of FLOAT_DTYPES.entries()) {
  deviceTest(`${dtype}: rows of a few thousand classes, at every placement`, async (t, device) => {
    let turn = 0;
    for (const classes of [1025, 2048, 4099]) {
      for (const placement of PLACEMENTS) {
        const sample = { rows: 3, classes, dtype, probabilities: turn % 4 === 3 };
        await checkRandom(t, device, { ...sample, ...placement, ...focalVariation(turn++) });
      }
    }
    await checkRandom(t, device, { rows: 150, classes: 1027, dtype });
  });

  deviceTest(`${dtype}: rows on both sides of what shared memory holds`, async (t, device) => {
    const classesIn = (kilobytes) => (kilobytes * 1024) / bytesPerElement(dtype);
    for (const [index, classes] of [classesIn(49), classesIn(112) - 1, classesIn(114) + 1].entries()) {
      const turn = 3 * dtypeIndex + index;
      const placement = PLACEMENTS[turn % PLACEMENTS.length];
      await checkRandom(t, device, { rows: 2, classes, dtype, ...placement, ...focalVariation(turn) });
    }
  });

  deviceTest(`${dtype}: rows the size of a vocabulary`, async (t, device) => {
    const samples = [
      { classes: 50257, out: 'logits', options: { reduction: 'none' }, perLoss: true },
      { classes: 70001, offset: 1, out: 2, options: { gamma: 1.5, gradOutput: 4096 }, weighted: true },
      { classes: 70001, offset: 3, out: 'logits', options: { gradOutput: 4096 }, probabilities: true, rows: 2 },
      { classes: 262144, options: { reduction: 'sum', gradOutput: 4096 } },
    ];
    for (const sample of samples) await checkRandom(t, device, { rows: 3, dtype, ...sample });
  });

  deviceTest(`${dtype}: a very long row may be ignored, mostly masked, or hold a NaN`, async (t, device) => {
    const classes = 60_001;
    const masked = Array(classes).fill(-Infinity).fill(1, -3).with(-1, 20);
    const logits = [Array(classes).fill(NaN), masked, masked.with(5, NaN)].flat();
    const labels = [-1, classes - 1, classes - 1];
    await checkFocal(t, 'softmax', device, {
      logits,
      labels,
      classes,
      dtype,
      options: { gamma: 0, reduction: 'none' },
    });
  });
}
