// The loss alone of millions of 16-bit logits in planes, which a GPU looks up in a table.
import * as ws from 'warpstep';
import { assertClose, assertRejects } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { focalTolerance, LOSSES } from '../helpers/focal-cases.mjs';
import { Random } from '../helpers/random.mjs';
import { castValues } from '../reference/cast.mjs';

const samplesFor = (logitsEach) => Math.ceil(2 ** 22 / logitsEach);

/** Repeats one sample, whose values are [pixels, classes], so the mean is that sample's. */
async function checkRepeated(t, device, { values, labels, dtype, range, options }) {
  const [pixels, samples] = [labels.length, samplesFor(values.length)];
  const classes = values.length / pixels;
  const sample = ws.tensor(values, { shape: [pixels, classes], dtype, device }).transpose();
  const logits = sample.expand([samples, classes, pixels]).to();
  const targets = ws.tensor(labels, { dtype: 'int64', device }).expand([samples, pixels]);
  const loss = ws.sigmoidFocalLoss(logits, targets, { ...options, dim: 1 });
  const expected = LOSSES.sigmoid.reference(castValues(values, dtype), labels, classes, options).loss;
  const tolerance = focalTolerance('float32', { ...options, range, terms: values.length });
  const label = `${classes} × ${pixels} from ${values[0]}, ${JSON.stringify(options)}`;
  assertClose(t, await loss.read(), expected, { ...tolerance, label });
}

for (const dtype of ['float16', 'bfloat16']) {
  deviceTest(`${dtype}: whole strips and ragged ones, with ignored pixels`, async (t, device) => {
    const random = new Random();
    for (const [classes, pixels, gamma] of [
      [1, 256, 2],
      [19, 448, 0.5],
      [21, 1001, 2],
      [150, 512, 2],
      [301, 718, 0],
    ]) {
      const labels = random.integers(pixels, -1, classes + 1);
      const isIgnored = (pixel) => labels[pixel] < 0 || labels[pixel] === 3;
      const values = Array.from({ length: pixels * classes }, (_, i) =>
        isIgnored(Math.floor(i / classes)) ? NaN : random.uniform(-6, 6),
      );
      await checkRepeated(t, device, { values, labels, dtype, range: 6, options: { gamma, ignoreIndex: 3 } });
    }
  });

  deviceTest(`${dtype}: logits within the table and beyond it keep their relative accuracy`, async (t, device) => {
    for (const logit of [-Infinity, -128, -17, -1e-3, -0, 0, 2 ** -20, 3, 127.5, 128, 6e4, Infinity, NaN]) {
      for (const label of [0, 1]) {
        const [values, labels] = [Array(256).fill(logit), Array(256).fill(label)];
        await checkRepeated(t, device, { values, labels, dtype, range: 17, options: { gamma: 2 } });
      }
    }
  });
}

deviceTest('a huge mean stays finite, and a label that is too large is reported', async (t, device) => {
  for (const pixels of [256, 509]) {
    const samples = samplesFor(5 * pixels);
    const logits = ws.full([samples, 5, pixels], 2 ** 127, { dtype: 'bfloat16', device });
    const labels = ws.full([samples, pixels], 1, { dtype: 'uint8', device });
    labels.slice(0, 1).fill(255);
    const options = { dim: 1, alpha: null, ignoreIndex: 255, normalizer: 4 * pixels };
    assertClose(t, await ws.sigmoidFocalLoss(logits, labels, options).read(), [2 ** 127]);
    labels.slice(1, 250, 251).slice(0, 1, 2).fill(6);
    const message = new RegExp(`got 6 in row ${pixels + 250}$`);
    await assertRejects(t, ws.sigmoidFocalLoss(logits, labels, options).read(), 'ERR_INVALID_LABEL', message);
  }
});
