import { expectNumber, expectOptions, FRACTION } from '../../runtime/arguments.js';
import type { Tensor } from '../../tensor/tensor.js';
import { defineOp } from '../gateway.js';
import type { Operands } from '../operands.js';
import { Classification, CLASSIFICATION_OPTIONS, type ClassificationOptions } from './classification.js';
import { GRAD_OPTIONS, type GradOptions, launchLoss, launchWithGrad, type Loss, type LossWithGrad } from './loss.js';
import { softmaxLoss } from './softmax.js';

export interface CrossEntropyOptions extends ClassificationOptions {
  /**
   * The share of each row's target that is spread evenly over all classes.
   * @defaultValue 0
   */
  labelSmoothing?: number;
}

const OPTIONS = [...CLASSIFICATION_OPTIONS, 'labelSmoothing'];
const OPTIONS_WITH_GRAD = [...OPTIONS, ...GRAD_OPTIONS];

function check(operands: Operands, logits: Tensor, labels: Tensor, chosen: CrossEntropyOptions): Loss {
  const problem = new Classification(operands, logits, labels, chosen, false);
  const smoothing = expectNumber(operands.op, 'labelSmoothing', chosen.labelSmoothing, FRACTION, 0);
  return softmaxLoss(problem, {
    gamma: 0,
    alpha: undefined,
    givenProbabilities: false,
    smoothing,
    meanOverCounted: true,
  });
}

/**
 * −log softmax(logits)[label]. `labels` holds a class for each row, or floats of the logits' shape. A negative label
 * ignores its row. The mean is PyTorch's: over the weights of the rows that count.
 */
export const crossEntropy = defineOp(
  'crossEntropy',
  (operands, logits: Tensor, labels: Tensor, options?: CrossEntropyOptions): Tensor =>
    launchLoss(operands, check(operands, logits, labels, expectOptions(operands.op, options, OPTIONS))),
);

/** `crossEntropy` and the logits' gradient, in one pass over the logits. */
export const crossEntropyWithGrad = defineOp(
  'crossEntropyWithGrad',
  (operands, logits: Tensor, labels: Tensor, options?: CrossEntropyOptions & GradOptions): LossWithGrad => {
    const chosen = expectOptions(operands.op, options, OPTIONS_WITH_GRAD);
    return launchWithGrad(operands, check(operands, logits, labels, chosen), chosen);
  },
);
