import { native } from '../../runtime/addon.js';
import {
  expectChoice,
  expectNumber,
  expectOptions,
  FRACTION,
  NON_NEGATIVE,
  type Range,
} from '../../runtime/arguments.js';
import { INTEGERS } from '../../tensor/dtype.js';
import { contiguousStrides } from '../../tensor/shape.js';
import { Tensor } from '../../tensor/tensor.js';
import { optionalSlot, restride, slot } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import type { Operands } from '../operands.js';
import {
  CLASSES,
  Classification,
  CLASSIFICATION_OPTIONS,
  type ClassificationOptions,
  countLabels,
  expectIgnoreIndex,
} from './classification.js';
import { gapBetweenRows, placeGradient } from './gaps.js';
import {
  GRAD_OPTIONS,
  type GradOptions,
  launchLoss,
  launchWithGrad,
  type Loss,
  type LossWithGrad,
  type Pass,
} from './loss.js';
import { prepareOutputs } from './outputs.js';
import { pairPass } from './pair.js';
import { softmaxLoss } from './softmax.js';

/** The mean is over rows, ignored ones included, unless a `normalizer` is given. */
export interface FocalOptions extends ClassificationOptions {
  /**
   * How strongly easy examples are discounted.
   * @defaultValue 2
   */
  gamma?: number;
  /**
   * The weight of the label's class; sigmoid gives the others 1 − alpha. With null, every class weighs 1.
   * @defaultValue 0.25
   */
  alpha?: number | null;
}

export interface SoftmaxFocalOptions extends FocalOptions {
  /**
   * With 'probabilities' the softmax is given; the gradient is still the logits'.
   * @defaultValue 'logits'
   */
  input?: 'logits' | 'probabilities';
}

const INPUTS = ['logits', 'probabilities'] as const;
const SIGMOID_OPTIONS = ['gamma', 'alpha', ...CLASSIFICATION_OPTIONS];
const SOFTMAX_OPTIONS = [...SIGMOID_OPTIONS, 'input'];
const SIGMOID_GRAD_OPTIONS = [...SIGMOID_OPTIONS, ...GRAD_OPTIONS];
const SOFTMAX_GRAD_OPTIONS = [...SOFTMAX_OPTIONS, ...GRAD_OPTIONS];

const expectGamma = (op: string, gamma: unknown) => expectNumber(op, 'gamma', gamma, NON_NEGATIVE, 2);
const expectAlpha = (op: string, alpha: unknown, range: Range) =>
  alpha === null ? undefined : expectNumber(op, 'alpha', alpha, range, 0.25);

function labelledSigmoidPass(problem: Classification, gamma: number, alpha: number | undefined): Pass {
  const layout = problem.outputLayout(true);
  const gap = gapBetweenRows(problem);
  const normalizer = problem.normalizer ?? problem.rows;
  return (call, reduced, request) => {
    const x = call.input(problem.logits, gap > 0 ? problem.logits.strides : problem.strides);
    const labels = call.input(problem.labels, problem.rowStrides);
    const weight = call.input(problem.weight);
    const [placed, gradGap] = placeGradient(x, gap, request, [labels, weight, normalizer]);
    const results = prepareOutputs(call, layout, x, normalizer, reduced, placed);
    native.sigmoidFocalLoss(
      call.stream,
      problem.caller,
      problem.rows,
      problem.classes,
      problem.inner,
      gap,
      gradGap,
      slot(x),
      slot(labels),
      problem.ignoreIndex,
      weight?.size ?? 0,
      optionalSlot(weight),
      gamma,
      alpha,
      ...results.outputs,
    );
    return results;
  };
}

function softSigmoidPass(problem: Classification, gamma: number, alpha: number | undefined): Pass {
  const { logits, weight } = problem;
  const pair = {
    x: logits,
    target: problem.labels,
    weight:
      weight &&
      restride(
        weight,
        logits.shape,
        logits.shape.map((_, dim) => (dim === problem.dim ? weight.strides[0] : 0)),
      ),
    normalizer: problem.normalizer ?? problem.rows,
    strides: problem.strides ?? contiguousStrides(logits.shape),
    lossDType: problem.outputLayout(true).lossDType,
  };
  return pairPass(pair, (checked) => {
    native.softSigmoidFocalLoss(...checked, gamma, alpha);
  });
}

function checkSigmoid(operands: Operands, logits: Tensor, labels: Tensor, chosen: FocalOptions): Loss {
  const { op } = operands;
  const problem = new Classification(operands, logits, labels, chosen, true);
  const passFor = problem.soft ? softSigmoidPass : labelledSigmoidPass;
  const pass = passFor(problem, expectGamma(op, chosen.gamma), expectAlpha(op, chosen.alpha, FRACTION));
  return {
    x: problem.logits,
    pass,
    reduced: problem.reduced,
    unreducedShape: problem.logits.shape,
    reads: problem.reads,
  };
}

function checkSoftmax(operands: Operands, logits: Tensor, labels: Tensor, chosen: SoftmaxFocalOptions): Loss {
  const { op } = operands;
  return softmaxLoss(new Classification(operands, logits, labels, chosen, false), {
    gamma: expectGamma(op, chosen.gamma),
    alpha: expectAlpha(op, chosen.alpha, NON_NEGATIVE),
    givenProbabilities: expectChoice(op, 'input', chosen.input, INPUTS, 'logits') === 'probabilities',
    smoothing: 0,
    meanOverCounted: false,
  });
}

/**
 * RetinaNet's loss. `logits` is [..., classes] and `labels` [...] of any integer dtype. The label `classes` means
 * background, and a negative one ignores its row. Floats or bools of the logits' shape are soft or multi-label targets.
 * Unreduced, the loss has the logits' shape.
 */
export const sigmoidFocalLoss = defineOp(
  'sigmoidFocalLoss',
  (operands, logits: Tensor, labels: Tensor, options?: FocalOptions): Tensor => {
    const chosen = expectOptions(operands.op, options, SIGMOID_OPTIONS);
    return launchLoss(operands, checkSigmoid(operands, logits, labels, chosen));
  },
);

/**
 * Focal cross entropy. `logits` is [..., classes] and `labels` [...] of any integer dtype. A negative label ignores its
 * row. Floats of the logits' shape are soft targets. Unreduced, the loss has one value for each row.
 */
export const softmaxFocalLoss = defineOp(
  'softmaxFocalLoss',
  (operands, logits: Tensor, labels: Tensor, options?: SoftmaxFocalOptions): Tensor => {
    const chosen = expectOptions(operands.op, options, SOFTMAX_OPTIONS);
    return launchLoss(operands, checkSoftmax(operands, logits, labels, chosen));
  },
);

/** `sigmoidFocalLoss` and the logits' gradient, in one pass over the logits. */
export const sigmoidFocalLossWithGrad = defineOp(
  'sigmoidFocalLossWithGrad',
  (operands, logits: Tensor, labels: Tensor, options?: FocalOptions & GradOptions): LossWithGrad => {
    const chosen = expectOptions(operands.op, options, SIGMOID_GRAD_OPTIONS);
    return launchWithGrad(operands, checkSigmoid(operands, logits, labels, chosen), chosen);
  },
);

/** `softmaxFocalLoss` and the logits' gradient, in one pass over the logits. */
export const softmaxFocalLossWithGrad = defineOp(
  'softmaxFocalLossWithGrad',
  (operands, logits: Tensor, labels: Tensor, options?: SoftmaxFocalOptions & GradOptions): LossWithGrad => {
    const chosen = expectOptions(operands.op, options, SOFTMAX_GRAD_OPTIONS);
    return launchWithGrad(operands, checkSoftmax(operands, logits, labels, chosen), chosen);
  },
);

/** How many labels lie in [0, classes), as a float32 scalar: RetinaNet's normalizer. */
export const countPositives = defineOp(
  'countPositives',
  (operands, labels: Tensor, classes: number, options?: Pick<FocalOptions, 'ignoreIndex'>): Tensor => {
    const { op } = operands;
    const values = operands.tensor('labels', labels, INTEGERS);
    expectNumber(op, 'classes', classes, CLASSES);
    const ignoreIndex = expectIgnoreIndex(op, expectOptions(op, options, ['ignoreIndex']).ignoreIndex);
    return launch(operands, (call) =>
      Tensor.sharing(countLabels(call, call.input(values), { classes, ignoreIndex }, 'float32')),
    );
  },
);
