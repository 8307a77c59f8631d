// Runs a focal loss or cross entropy on random inputs of any layout, and compares it with the reference.
import * as ws from 'warpstep';
import { castValues } from '../reference/cast.mjs';
import { crossEntropy } from '../reference/focal.mjs';
import { sizeOf } from '../reference/layout.mjs';
import { assertClose } from './assertions.mjs';
import { exponentRange, focalTolerance, LOSSES } from './focal-cases.mjs';
import { ALIGNED, assertFencesIntact, fenced, wideOf } from './kernels.mjs';
import { Random } from './random.mjs';
import { makeTensor } from './tensors.mjs';

export const CLASS_LOSSES = {
  ...LOSSES,
  crossEntropy: { loss: ws.crossEntropy, withGrad: ws.crossEntropyWithGrad, reference: crossEntropy },
};

function randomTargets(kind, random, { rows, classes, soft, ignoreIndex }) {
  if (soft) {
    const most = kind === 'sigmoid' ? 1 : 2 / classes;
    return castValues(
      Array.from({ length: rows * classes }, () => random.pick([0, most, random.uniform(0, most)])),
      soft,
    );
  }
  const edges = [classes - 1, ignoreIndex ?? -1, kind === 'sigmoid' ? classes : 0, -100];
  return Array.from({ length: rows }, (_, row) => (row % 3 ? random.integer(0, classes) : edges[(row / 3) % 4]));
}

/**
 * The logits are [outer, classes, inner], with dim 1.
 * - layout: 'planes' is row-major, and 'rows' channels-last, with `padding` elements after each row
 * - soft: the dtype of soft targets
 * - reach: the largest magnitude of a logit
 * - flags: inPlace, weighted, perLoss (an upstream gradient for each loss), perSample (a normalizer for each)
 */
export async function checkClassLoss(t, kind, device, sample) {
  const { outer = 2, classes, inner, layout = 'planes', padding, dtype = 'float32', offset = ALIGNED, soft } = sample;
  const label = `${kind} ${JSON.stringify(sample)}`;
  const [random, rows] = [new Random(classes + inner), outer * inner];
  const options = { ...sample.options };
  const reduced = options.reduction !== 'none';
  const lossShape = reduced ? [] : kind === 'sigmoid' ? [outer, classes, inner] : [outer, inner];

  // The reference takes the classes last.
  const swapped = (tensor) => (tensor.shape.length === 3 ? tensor.transpose(1, 2) : tensor);
  const placement = { shape: [outer, inner, classes], order: layout === 'planes' ? [0, 2, 1] : [0, 1, 2], device };
  const spread = (count, low, high) => Array.from({ length: count }, () => random.uniform(low, high));
  const [probabilities, reach] = [options.input === 'probabilities', sample.reach ?? 6];
  const values = castValues(
    spread(rows * classes, ...(probabilities ? [0.01 / classes, 1 / classes] : [-reach, reach])),
    dtype,
  );
  const stored = (padding ? makeTensor : fenced)(values, { ...placement, dtype, offset, padding });
  const logits = swapped(stored);
  const targets = randomTargets(kind, random, { rows, classes, soft, ignoreIndex: options.ignoreIndex });
  const labels = soft
    ? swapped(makeTensor(targets, { ...placement, dtype: soft, offset }))
    : makeTensor(targets, { shape: [outer, inner], dtype: 'int64', device });

  const given = { ...options, dim: 1 };
  if (sample.weighted)
    given.weight = ws.tensor((options.weight = castValues(spread(classes, 0.25, 2), 'float32')), { device });
  if (sample.perSample)
    given.normalizer = ws.tensor((options.normalizer = [0, ...random.integers(outer - 1, 2, 9)]), { device });
  let gradOutput = (options.gradOutput = (options.reduction ?? 'mean') === 'mean' ? rows : 2);
  if (sample.perLoss && !reduced) {
    options.gradOutput = castValues(spread(sizeOf(lossShape), -2, 2), 'float32');
    gradOutput = swapped(makeTensor(options.gradOutput, kind === 'sigmoid' ? placement : { shape: lossShape, device }));
  }

  const { loss: lossOf, withGrad, reference } = CLASS_LOSSES[kind];
  const alone = lossOf(logits, labels, given);
  const { loss, grad } = withGrad(logits, labels, { ...given, gradOutput, out: sample.inPlace ? logits : undefined });
  t.deepEqual([loss.shape, loss.dtype, grad.shape], [lossShape, wideOf(dtype), logits.shape], label);
  t.true((layout === 'planes' ? grad : swapped(grad)).isContiguous || Boolean(padding && sample.inPlace), label);

  const expected = reference(values, targets, classes, { ...options, soft });
  const formula = {
    gamma: kind === 'crossEntropy' ? 0 : options.gamma,
    range: exponentRange(kind === 'sigmoid' ? kind : 'softmax', values, options),
  };
  const rowTerms = kind === 'sigmoid' ? 1 : classes;
  const lossTolerance = focalTolerance(loss.dtype, { ...formula, terms: reduced ? values.length : rowTerms });
  const { rtol, atol } = focalTolerance(dtype, { ...formula, terms: rowTerms });
  // What cancels does so in the working precision, before it is rounded to the dtype.
  const working = focalTolerance(loss.dtype, { ...formula, terms: rowTerms }).rtol;
  const gradTolerance = { rtol, atol: expected.scale.map((size) => atol + working * size) };
  assertClose(t, await swapped(alone).read(), expected.loss, { ...lossTolerance, label: `${label}: loss alone` });
  assertClose(t, await swapped(loss).read(), expected.loss, { ...lossTolerance, label: `${label}: loss` });
  assertClose(t, await swapped(grad).read(), expected.grad, { ...gradTolerance, label: `${label}: grad` });
  if (!padding) await assertFencesIntact(t, [stored], label);
}
