// Runs a focal loss on given or random inputs, and compares it with the reference.
import fc from 'fast-check';
import * as ws from 'warpstep';
import { castValues, epsilon, FLOAT_DTYPES, smallestSubnormal } from '../reference/cast.mjs';
import { sigmoidFocal, softmaxFocal } from '../reference/focal.mjs';
import { assertClose, assertSame } from './assertions.mjs';
import { ALIGNED, assertFencesIntact, fenced, wideOf } from './kernels.mjs';
import { Random } from './random.mjs';
import { makeTensor } from './tensors.mjs';

export const LOSSES = {
  sigmoid: { loss: ws.sigmoidFocalLoss, withGrad: ws.sigmoidFocalLossWithGrad, reference: sigmoidFocal },
  softmax: { loss: ws.softmaxFocalLoss, withGrad: ws.softmaxFocalLossWithGrad, reference: softmaxFocal },
};

/** Where the logits and the gradient start, in elements. Without `out` the op allocates the gradient. */
export const PLACEMENTS = [
  { offset: ALIGNED },
  { offset: 1 },
  { offset: ALIGNED, out: 3 },
  { offset: 1, out: 1 },
  { offset: 5, out: 2 },
  { offset: ALIGNED, out: 'logits' },
  { offset: 3, out: 'logits' },
];

/** The largest argument that an exponential sees. */
export function exponentRange(kind, logits, { input }) {
  let [lowest, highest] = [Infinity, -Infinity];
  for (const given of logits) {
    const value = input === 'probabilities' ? Math.log(given) : given;
    if (Number.isFinite(value)) [lowest, highest] = [Math.min(lowest, value), Math.max(highest, value)];
  }
  return Math.max(0, kind === 'softmax' ? highest - lowest : Math.max(highest, -lowest));
}

/**
 * Purely relative, so that tiny gradients count. e^x turns a rounding of x into |x| roundings of its result, the power
 * γ multiplies those, and a sum of n terms adds about √n. GPUs flush what is below float32's normal range.
 */
export function focalTolerance(dtype, { gamma = 2, range, terms }) {
  const roundings = (1 + gamma) * (16 + 3 * range + Math.sqrt(terms) / 2);
  return {
    rtol: epsilon(dtype) / 2 + roundings * epsilon(wideOf(dtype)),
    atol: smallestSubnormal(dtype) + (dtype === 'float64' ? 2 ** -1000 : 2 ** -110),
  };
}

/** `logits` and `labels` are flat arrays, and so are the options `weight` and `gradOutput` where they are tensors. */
export async function checkFocal(t, kind, device, sample) {
  const { labels, classes, dtype = 'float32', labelDType = 'int32', offset, out, options = {} } = sample;
  const { leading = [labels.length], sideDType = 'float32' } = sample;
  const label = `${kind} ${dtype} [${leading}] × ${classes}, offset ${offset}, out ${out}, gamma ${options.gamma}`;
  const shape = [...leading, classes];
  const reduced = options.reduction !== 'none';
  const lossShape = reduced ? [] : kind === 'sigmoid' ? shape : leading;

  const logits = fenced(sample.logits, { shape, dtype, device, offset });
  const values = await logits.read();
  const targets = makeTensor(labels, { shape: leading, dtype: labelDType, device, offset: 1 });
  const side = (array, sideShape) => fenced(array, { shape: sideShape, dtype: sideDType, device, offset });
  const { gradOutput, ...plain } = options;
  const lossOptions = { ...plain, weight: options.weight && side(options.weight) };
  const destination = typeof out === 'number' ? fenced(values, { shape, dtype, device, offset: out }) : out && logits;

  const alone = LOSSES[kind].loss(logits, targets, lossOptions);
  const { loss, grad } = LOSSES[kind].withGrad(logits, targets, {
    ...lossOptions,
    gradOutput: Array.isArray(gradOutput) ? side(gradOutput, lossShape) : gradOutput,
    out: destination,
  });
  t.deepEqual([loss.shape, loss.dtype, grad.shape, grad.dtype], [lossShape, wideOf(dtype), shape, dtype], label);
  if (destination) t.is(grad, destination);

  const expected = LOSSES[kind].reference(values, labels, classes, options);
  const formula = { gamma: options.gamma, range: exponentRange(kind, values, options) };
  const rowTerms = kind === 'softmax' ? classes : 1;
  const lossTolerance = focalTolerance(loss.dtype, { ...formula, terms: reduced ? values.length : rowTerms });
  const gradTolerance = focalTolerance(dtype, { ...formula, terms: rowTerms });
  assertClose(t, await alone.read(), expected.loss, { ...lossTolerance, label: `${label}: loss alone` });
  assertClose(t, await loss.read(), expected.loss, { ...lossTolerance, label: `${label}: loss` });
  assertClose(t, await grad.read(), expected.grad, { ...gradTolerance, label: `${label}: grad` });
  if (out !== 'logits') assertSame(t, await logits.read(), values, `${label}: logits`);
  await assertFencesIntact(t, destination ? [logits, destination] : [logits], label);
}

/**
 * Random logits and labels for `checkFocal`. Labels include the first and last class, background and ignored rows.
 * Flags: weighted, perLoss (an upstream gradient for each loss), probabilities.
 */
export function randomFocal(kind, { rows, classes, seed = 1, weighted, perLoss, probabilities, ...sample }) {
  const random = new Random(seed);
  const highest = kind === 'sigmoid' ? classes : classes - 1;
  const edges = [classes - 1, 0, highest, -1];
  const labels = Array.from({ length: rows }, (_, row) =>
    row % 3 === 0 ? edges[(row / 3) % edges.length] : random.integer(0, classes),
  );
  let logits = new Float64Array(rows * classes).map(() => random.uniform(-6, 6));
  const sideValues = (count, low) =>
    castValues(
      Array.from({ length: count }, () => random.uniform(low, 2)),
      sample.sideDType ?? 'float32',
    );
  const options = { ...sample.options };
  if (weighted) options.weight = sideValues(random.pick([classes, highest + 1]), 0.25);
  // Undoing the mean keeps float16 gradients clear of the subnormals, where any answer would be close.
  if ((options.reduction ?? 'mean') === 'mean') options.gradOutput ??= rows + 0.5;
  if (perLoss && options.reduction === 'none' && rows > 1)
    options.gradOutput = sideValues(kind === 'sigmoid' ? rows * classes : rows, -2);
  if (probabilities) {
    options.input = 'probabilities';
    const totals = new Float64Array(rows);
    logits.forEach((x, i) => (totals[Math.floor(i / classes)] += Math.exp(x)));
    logits = logits.map((x, i) => Math.exp(x) / totals[Math.floor(i / classes)]);
  }
  return { ...sample, logits, labels, classes, options };
}

/** Arbitraries for the arguments of `randomFocal` other than the shape. */
export const FOCAL_SETTINGS = {
  seed: fc.nat(),
  dtype: fc.constantFrom(...FLOAT_DTYPES),
  sideDType: fc.constantFrom(...FLOAT_DTYPES),
  labelDType: fc.constantFrom('int64', 'int32', 'int16'),
  offset: fc.constantFrom(ALIGNED, ALIGNED, 1, 2, 4, 7),
  out: fc.constantFrom(undefined, 'logits', ALIGNED, 1, 4),
  weighted: fc.boolean(),
  perLoss: fc.boolean(),
  options: fc.record({
    gamma: fc.constantFrom(2, 2, 0, 0.5, 1, 1.5, 5),
    alpha: fc.constantFrom(0.25, 0.6, 1, 0),
    reduction: fc.constantFrom('none', 'none', 'sum', 'mean'),
  }),
};

/** The `turn`-th of a cycle of settings. Its periods are coprime with each other and with PLACEMENTS'. */
export function focalVariation(turn) {
  return {
    seed: turn,
    weighted: turn % 5 < 2,
    perLoss: turn % 11 < 5,
    options: { gamma: [2, 1.5][turn % 2], reduction: ['none', 'mean', 'sum'][turn % 3] },
  };
}
