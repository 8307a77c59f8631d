import { native } from '../../runtime/addon.js';
import { expectNumber, expectOptions, NON_NEGATIVE } from '../../runtime/arguments.js';
import { type DType, FLOATS, wideOf } from '../../tensor/dtype.js';
import { broadcast } from '../../tensor/reshaping.js';
import type { Scalar, Tensor } from '../../tensor/tensor.js';
import type { View } from '../../tensor/view.js';
import { defineOp } from '../gateway.js';
import { launchLoss } from './loss.js';
import { expectNormalizer, expectReduction, type Reduction, workingStrides } from './outputs.js';
import { pairPass } from './pair.js';

export interface SmoothL1Options {
  /**
   * The distance up to which the loss is quadratic. With 0 it is the L1 loss.
   * @defaultValue 1
   */
  beta?: number;
  /** Floats or bools that broadcast to `x`. Where one is 0, neither `x` nor the target is looked at. */
  weight?: Tensor;
  /**
   * What 'mean' divides by: a number, one element, or one for each index of dim 0. 0 counts as 1.
   * @defaultValue the number of elements
   */
  normalizer?: Scalar;
  /**
   * How the elements' losses are combined.
   * @defaultValue 'mean'
   */
  reduction?: Reduction;
}

const OPTIONS = ['beta', 'weight', 'normalizer', 'reduction'];
const WEIGHT_DTYPES: readonly DType[] = [...FLOATS, 'bool'];

/** With d = |x − target|: d² / 2β where d < β, and d − β / 2 elsewhere. The two may have different float dtypes. */
export const smoothL1Loss = defineOp(
  'smoothL1Loss',
  (operands, x: Tensor, target: Tensor, options?: SmoothL1Options): Tensor => {
    const { op } = operands;
    const values = operands.tensor('x', x, FLOATS);
    const targets = operands.tensor('target', target, FLOATS, values.shape);
    const chosen = expectOptions(op, options, OPTIONS);
    const beta = expectNumber(op, 'beta', chosen.beta, NON_NEGATIVE, 1);
    const given = operands.optional('weight', chosen.weight, WEIGHT_DTYPES);
    const weight = given && broadcast(op, 'weight', given, values.shape);
    const reduction = expectReduction(op, chosen.reduction);
    const normalizer = expectNormalizer(operands, chosen.normalizer, reduction, values.shape.at(0)) ?? values.size;
    const strides = workingStrides(values, normalizer);
    const lossDType = wideOf(targets.dtype === 'float64' ? targets.dtype : values.dtype);
    // The loss is symmetric, so the target's gradient comes from swapping the two.
    const passFor = (first: View, second: View) =>
      pairPass({ x: first, target: second, weight, normalizer, strides, lossDType }, (pair) => {
        native.smoothL1Loss(...pair, beta);
      });
    return launchLoss(operands, {
      x: values,
      pass: passFor(values, targets),
      reduced: reduction !== 'none',
      unreducedShape: values.shape,
      reads: { x: values, target: targets, weight, normalizer },
      target: operands.needsGradient(targets) ? { view: targets, pass: passFor(targets, values) } : undefined,
    });
  },
);
