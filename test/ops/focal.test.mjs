// What both focal losses have in common.
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertRejects, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { checkFocal, focalTolerance, LOSSES, randomFocal } from '../helpers/focal-cases.mjs';
import { assertSameBits, bitsOf, DIFFERENCE_TOLERANCE, finiteDifferences, peakBytesOf } from '../helpers/kernels.mjs';
import { Random } from '../helpers/random.mjs';
import { AWKWARD_LAYOUTS, makeTensor } from '../helpers/tensors.mjs';
import { FLOAT_DTYPES, INTEGER_DTYPES } from '../reference/cast.mjs';

const labelsOn = (device, labels) => ws.tensor(labels, { dtype: 'int32', device });

function largeInputs(device, rows, classes, dtype = 'float32') {
  const labels = labelsOn(device, new Random().integers(rows, -1, classes));
  return [ws.randn([rows, classes], { dtype, device, seed: 1, std: 3 }), labels];
}

for (const [kind, { loss: lossOf, withGrad, reference }] of Object.entries(LOSSES)) {
  const checkRandom = (t, device, sample) => checkFocal(t, kind, device, randomFocal(kind, sample));

  deviceTest(`${kind}: takes any leading dims, or none`, async (t, device) => {
    for (const leading of [[], [2, 3], [2, 1, 3, 2]]) {
      const rows = leading.reduce((a, b) => a * b, 1);
      for (const reduction of ['none', 'mean']) {
        await checkRandom(t, device, { rows, classes: 5, leading, perLoss: true, options: { reduction } });
      }
    }
  });

  deviceTest(`${kind}: takes labels of every integer dtype`, async (t, device) => {
    for (const labelDType of INTEGER_DTYPES) {
      const labels = labelDType === 'uint8' ? [0, 200, 255] : [127, -1, -128];
      await checkFocal(t, kind, device, { logits: new Random().values(3 * 256), labels, classes: 256, labelDType });
    }
  });

  deviceTest(`${kind}: no rows give a loss of 0`, async (t, device) => {
    for (const dtype of FLOAT_DTYPES) {
      const inputs = [ws.zeros([0, 80], { dtype, device }), ws.zeros([0], { dtype: 'int64', device })];
      t.is(await lossOf(...inputs).item(), 0);
      t.is(await withGrad(...inputs, { reduction: 'sum' }).loss.item(), 0);
      t.deepEqual(withGrad(...inputs).grad.shape, [0, 80]);
      t.is(lossOf(...inputs, { reduction: 'none' }).size, 0);
    }
  });

  deviceTest(`${kind}: an ignored row gives zeros whatever it holds, and counts in the mean`, async (t, device) => {
    for (const dtype of FLOAT_DTYPES) {
      for (const classes of [1, 3, 8, 91, 1500]) {
        const logits = [NaN, 0.5, Infinity, -Infinity].flatMap((x) => Array(classes).fill(x));
        const gradOutput = [NaN, 2, Infinity, 1].flatMap((x) => Array(kind === 'sigmoid' ? classes : 1).fill(x));
        const sample = { logits, labels: [-1, 0, -100, -1], classes, dtype };
        await checkFocal(t, kind, device, { ...sample, out: 'logits' });
        await checkFocal(t, kind, device, { ...sample, options: { reduction: 'none', gradOutput } });
      }
    }
  });

  deviceTest(`${kind}: a normalizer is a number or a tensor, and 0 counts as 1`, async (t, device) => {
    const logits = makeTensor(new Random().values(12), { shape: [4, 3], dtype: 'float64', device });
    const labels = labelsOn(device, [0, -1, 2, 1]);
    const summed = withGrad(logits, labels, { reduction: 'sum' });
    const normalizers = [
      [2.5, 2.5],
      [0, 1],
      [ws.countPositives(labels, 3), 3],
      [ws.tensor([7], { dtype: 'int64', device }), 7],
      [ws.tensor(0.5, { dtype: 'float16', device }), 0.5],
      [ws.zeros([], { device }), 1],
    ];
    for (const [normalizer, divisor] of normalizers) {
      const result = withGrad(logits, labels, { normalizer });
      for (const key of ['loss', 'grad']) {
        const expected = (await summed[key].read()).map((value) => value / divisor);
        assertClose(t, await result[key].read(), expected, { dtype: 'float64', label: `${key} over ${divisor}` });
      }
    }
  });

  deviceTest(`${kind}: a loss scale on the device applies before rounding, to the gradient only`, async (t, device) => {
    const [values, labels] = [kind === 'sigmoid' ? [8, -8] : [4, -4], [0]];
    const options = { gradOutput: 2 ** 40 };
    const scale = ws.zeros([], { device }).fill(options.gradOutput);
    const logits = ws.tensor([values], { dtype: 'float16', device });
    const unscaled = await withGrad(logits, labelsOn(device, labels)).grad.read();
    t.true(unscaled.every((value) => value === 0));
    const { loss, grad } = withGrad(logits, labelsOn(device, labels), { gradOutput: scale });
    const expected = reference(values, labels, 2, options);
    assertClose(t, await grad.read(), expected.grad, focalTolerance('float16', { range: 12, terms: 2 }));
    assertClose(t, await loss.read(), expected.loss, focalTolerance('float32', { range: 12, terms: 2 }));
  });

  deviceTest(`${kind}: strided logits, labels and gradients give what dense ones do`, async (t, device) => {
    const shape = [3, 4, 5];
    const { logits, labels } = randomFocal(kind, { rows: 12, classes: 5 });
    const expected = reference(logits, labels, 5).grad;
    for (const [label, layoutOf] of Object.entries(AWKWARD_LAYOUTS)) {
      const floats = (values) => makeTensor(values, { shape, dtype: 'float64', device, ...layoutOf(shape) });
      const targets = makeTensor(labels, { shape: [3, 4], dtype: 'int64', device, ...layoutOf([3, 4]) });
      const scores = floats(logits);
      for (const out of [undefined, floats(logits), scores]) {
        const { grad } = withGrad(scores, targets, { out });
        assertClose(t, await grad.read(), expected, { ...focalTolerance('float64', { range: 12, terms: 5 }), label });
      }
    }
  });

  deviceTest(`${kind}: a gradient that partly overlaps the logits is as if they were read first`, async (t, device) => {
    const [logits, labels] = largeInputs(device, 5001, 10);
    const [from, to] = [logits.slice(0, 0, 5000), logits.slice(0, 1)];
    const expected = await withGrad(from.to(), labels.slice(0, 1)).grad.read();
    const { grad } = withGrad(from, labels.slice(0, 1), { out: to });
    assertClose(t, await grad.read(), expected, focalTolerance('float32', { range: 24, terms: 10 }));
  });

  deviceTest(`${kind}: the gradient matches finite differences`, async (t, device) => {
    const values = new Random(5).values(12, 'float64', { std: 2 });
    const labels = labelsOn(device, [1, -1, kind === 'sigmoid' ? 3 : 2, 0]);
    const logitsOf = (data) => ws.tensor(Float64Array.from(data), { shape: [4, 3], device });
    for (const gamma of [0, 0.5, 2, 3.3]) {
      const options = { gamma, alpha: 0.3, weight: ws.tensor([0.5, 2, 1.5], { device }) };
      const slopes = await finiteDifferences(values, (moved) => lossOf(logitsOf(moved), labels, options).item());
      assertClose(t, await withGrad(logitsOf(values), labels, options).grad.read(), slopes, DIFFERENCE_TOLERANCE);
    }
  });

  deviceTest(`${kind}: every run gives the same bits`, async (t, device) => {
    for (const classes of [7, 80, 3001]) {
      const inputs = largeInputs(device, Math.floor(300_000 / classes), classes);
      const first = await bitsOf(withGrad(...inputs));
      for (let run = 0; run < 3; run++) assertSameBits(t, await bitsOf(withGrad(...inputs)), first);
    }
  });

  deviceTest(`${kind}: allocates only the gradient, and not even that in place`, async (t, device) => {
    const [logits, labels] = largeInputs(device, 2048, 1000, 'float16');
    const gradBytes = 2 * logits.size;
    const slack = gradBytes / 16;
    // A stream's scratch, whose size does not follow the logits', comes with its first use.
    lossOf(logits, labels);
    t.true((await peakBytesOf(device, () => lossOf(logits, labels))) < slack);
    const allocating = await peakBytesOf(device, () => withGrad(logits, labels));
    t.true(allocating > gradBytes - slack && allocating < gradBytes + slack, `${allocating} bytes`);
    t.true((await peakBytesOf(device, () => withGrad(logits, labels, { out: logits }))) < slack);
  });

  deviceTest(`${kind}: a label that is too large is reported once, and gets no gradient`, async (t, device) => {
    for (const classes of [2, 8, 200, 1500, 60_001]) {
      for (const wrong of [kind === 'sigmoid' ? classes + 1 : classes, classes + 3]) {
        const logits = ws.full([3, classes], 0.5, { device });
        const weight = ws.full([classes], 1, { device });
        const { grad } = withGrad(logits, labelsOn(device, [0, wrong, 1]), { weight });
        const message = new RegExp(`^${kind}FocalLossWithGrad: .*got ${wrong} in row 1$`);
        await assertRejects(t, grad.read(), 'ERR_INVALID_LABEL', message);
        const ignored = withGrad(logits, labelsOn(device, [0, -1, 1]), { weight }).grad;
        assertClose(t, await grad.read(), await ignored.read());
      }
    }
  });

  deviceTest(`${kind}: bad arguments are named, and change nothing`, async (t, device) => {
    const zeros = (shape, dtype) => ws.zeros(shape, { dtype, device });
    const [logits, labels] = [ws.full([2, 3], 1, { device }), zeros([2], 'int32')];
    assertInvalid(t, () => withGrad([[1]], labels), new RegExp(`^${kind}FocalLossWithGrad: expected logits to be`));
    assertInvalid(t, () => lossOf(zeros([2, 3], 'int32'), labels), /dtype of logits .*float32.*got 'int32'/);
    assertInvalid(t, () => lossOf(zeros([]), labels), /shape of logits to be \[\.\.\., classes\], got \[\]/);
    assertInvalid(t, () => lossOf(zeros([2, 0]), labels), /last dim of logits .*got 0/);
    assertInvalid(t, () => lossOf(logits, zeros([2])), /dtype of labels .*got 'float32'/);
    assertInvalid(t, () => lossOf(logits, zeros([3], 'int32')), /shape of labels to be \[2\], got \[3\]/);
    assertInvalid(t, () => lossOf(logits, labels, { gradOutput: 2 }), /unknown option 'gradOutput'/);
    const refusals = [
      [{ gama: 2 }, /unknown option 'gama'.*gamma/],
      [{ gamma: -1 }, /gamma .*at least 0, got -1/],
      [{ gamma: '2' }, /gamma .*got '2'/],
      [{ alpha: NaN }, /alpha .*got NaN/],
      [{ reduction: 'avg' }, /reduction .*'mean', got 'avg'/],
      [{ input: 'log' }, kind === 'sigmoid' ? /unknown option 'input'/ : /input .*'probabilities', got 'log'/],
      [{ weight: zeros([kind === 'sigmoid' ? 5 : 4]) }, /shape of weight to be \[3\]/],
      [{ normalizer: 2, reduction: 'sum' }, /'mean' when a normalizer is given, got 'sum'/],
      [{ normalizer: -1 }, /normalizer .*got -1/],
      [{ gradOutput: zeros([2]) }, /gradOutput to be a tensor of one element/],
      [{ gradOutput: zeros([5]), reduction: 'none' }, /shape of gradOutput .*got \[5\]/],
      [{ out: zeros([3, 2]) }, /shape of out to be \[2, 3\], got \[3, 2\]/],
      [{ out: zeros([2, 3], 'float16') }, /dtype of out to be float32, got 'float16'/],
      [{ out: zeros([1, 3]).expand([2, 3]) }, /out/],
    ];
    for (const [options, message] of refusals) {
      assertInvalid(t, () => withGrad(logits, labels, { out: logits, ...options }), message);
    }
    assertSame(t, await logits.read(), Array(6).fill(1));
    labels.dispose();
    assertThrows(t, () => lossOf(logits, labels), 'ERR_DISPOSED', /labels has been disposed/);
  });

  gpuTest(`${kind}: labels on another device are refused`, (t, device) => {
    const logits = ws.zeros([1, 3], { device });
    assertInvalid(t, () => lossOf(logits, labelsOn('cpu', [0])), /device of labels to be cuda:\d+, got 'cpu'/);
  });
}
