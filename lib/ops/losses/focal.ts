import type { FocalArguments } from '../../../binding/losses.js';
import { native } from '../../runtime/addon.js';
import {
  expectChoice,
  expectNumber,
  expectOptions,
  FRACTION,
  integersIn,
  NON_NEGATIVE,
} from '../../runtime/arguments.js';
import { unexpected } from '../../runtime/errors.js';
import { FLOATS, INTEGERS, wideOf } from '../../tensor/dtype.js';
import { type Scalar, Tensor } from '../../tensor/tensor.js';
import { optionalSlot, scalarSlot, slot } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import type { Operands } from '../operands.js';
import {
  expectNormalizer,
  expectReduction,
  type GradOptions,
  launchLoss,
  launchWithGrad,
  type Loss,
  type LossWithGrad,
  type Pass,
} from './loss.js';

export interface FocalOptions {
  /** How strongly easy examples are discounted: 2. */
  gamma?: number;
  /** The weight of the label's class: 0.25. */
  alpha?: number;
  /** 'mean' */
  reduction?: 'none' | 'sum' | 'mean';
  /** Per class, picked by the row's label. */
  weight?: Tensor;
  /** What 'mean' divides by: the number of rows (not elements) unless given; 0 counts as 1. Refused with other reductions. */
  normalizer?: Scalar;
}

export interface SoftmaxFocalOptions extends FocalOptions {
  /** 'logits'. With 'probabilities' the softmax is given; the gradient is still the logits'. */
  input?: 'logits' | 'probabilities';
}

const CLASSES = integersIn(1, 2 ** 30);
const INPUTS = ['logits', 'probabilities'] as const;

const SIGMOID_OPTIONS = ['gamma', 'alpha', 'reduction', 'weight', 'normalizer'];
const SOFTMAX_OPTIONS = [...SIGMOID_OPTIONS, 'input'];
const [SIGMOID_GRAD_OPTIONS, SOFTMAX_GRAD_OPTIONS] = [SIGMOID_OPTIONS, SOFTMAX_OPTIONS].map((known) => [
  ...known,
  'gradOutput',
  'out',
]);

function focalLoss(
  operands: Operands,
  sigmoid: boolean,
  logits: Tensor,
  labels: Tensor,
  chosen: SoftmaxFocalOptions,
): Loss {
  const { op } = operands;
  const scores = operands.tensor('logits', logits, FLOATS);
  operands.atLeastDims('logits', scores, 1, '[..., classes]');
  const classes = expectNumber(op, 'the last dim of logits', scores.shape.at(-1), CLASSES);
  const targets = operands.tensor('labels', labels, INTEGERS, scores.shape.slice(0, -1));
  const gamma = expectNumber(op, 'gamma', chosen.gamma, NON_NEGATIVE, 2);
  const alpha = expectNumber(op, 'alpha', chosen.alpha, sigmoid ? FRACTION : NON_NEGATIVE, 0.25);
  const reduction = expectReduction(op, chosen.reduction);
  const givenProbabilities = expectChoice(op, 'input', chosen.input, INPUTS, 'logits') === 'probabilities';
  const weight = operands.optional('weight', chosen.weight, FLOATS);
  if (weight && (weight.shape.length !== 1 || (weight.size !== classes && !(sigmoid && weight.size === classes + 1))))
    throw unexpected(
      op,
      'the shape of weight',
      sigmoid ? `[${classes}] or [${classes + 1}]` : `[${classes}]`,
      weight.shape,
    );
  const normalizer = expectNormalizer(operands, chosen.normalizer, reduction, targets.size);
  const unreducedShape = sigmoid ? scores.shape : targets.shape;

  const pass: Pass = (call, reduced, request) => {
    const [x, y, weights, upstreams] = [
      call.input(scores),
      call.input(targets),
      call.input(weight),
      call.input(request?.upstream),
    ];
    const [divisor, scale] = [call.input(normalizer), call.input(request?.scale ?? 1)];
    const loss = call.allocate(reduced ? [] : unreducedShape, wideOf(scores.dtype));
    const grad = request && (call.output(request.out, { inPlaceOf: x }) ?? call.allocate(scores.shape, scores.dtype));
    const problem: FocalArguments = [
      call.stream,
      y.size,
      classes,
      slot(x),
      slot(y),
      weight?.size ?? 0,
      optionalSlot(weights),
      gamma,
      alpha,
      reduced,
      scalarSlot(divisor),
      slot(loss),
      optionalSlot(grad),
      scalarSlot(scale),
      optionalSlot(upstreams),
    ];
    if (sigmoid) native.sigmoidFocalLoss(...problem);
    else native.softmaxFocalLoss(...problem, givenProbabilities);
    return { loss, grad };
  };
  return {
    x: scores,
    pass,
    reduced: reduction !== 'none',
    unreducedShape,
    reads: { logits: scores, labels: targets, weight, normalizer },
  };
}

/**
 * RetinaNet's loss. `logits` is [..., classes] and `labels` [...] of any integer dtype. The label `classes` means
 * background, and a negative one ignores its row. Unreduced, the loss has the logits' shape.
 */
export const sigmoidFocalLoss = defineOp(
  'sigmoidFocalLoss',
  (operands, logits: Tensor, labels: Tensor, options?: FocalOptions): Tensor => {
    const chosen = expectOptions(operands.op, options, SIGMOID_OPTIONS);
    return launchLoss(operands, focalLoss(operands, true, logits, labels, chosen));
  },
);

/**
 * Focal cross entropy. `logits` is [..., classes] and `labels` [...] of any integer dtype. A negative label ignores its
 * row. Unreduced, the loss has the labels' shape.
 */
export const softmaxFocalLoss = defineOp(
  'softmaxFocalLoss',
  (operands, logits: Tensor, labels: Tensor, options?: SoftmaxFocalOptions): Tensor => {
    const chosen = expectOptions(operands.op, options, SOFTMAX_OPTIONS);
    return launchLoss(operands, focalLoss(operands, false, logits, labels, chosen));
  },
);

/** `sigmoidFocalLoss` and the logits' gradient, in one pass over the logits. */
export const sigmoidFocalLossWithGrad = defineOp(
  'sigmoidFocalLossWithGrad',
  (operands, logits: Tensor, labels: Tensor, options?: FocalOptions & GradOptions): LossWithGrad => {
    const chosen = expectOptions(operands.op, options, SIGMOID_GRAD_OPTIONS);
    return launchWithGrad(operands, focalLoss(operands, true, logits, labels, chosen), chosen);
  },
);

/** `softmaxFocalLoss` and the logits' gradient, in one pass over the logits. */
export const softmaxFocalLossWithGrad = defineOp(
  'softmaxFocalLossWithGrad',
  (operands, logits: Tensor, labels: Tensor, options?: SoftmaxFocalOptions & GradOptions): LossWithGrad => {
    const chosen = expectOptions(operands.op, options, SOFTMAX_GRAD_OPTIONS);
    return launchWithGrad(operands, focalLoss(operands, false, logits, labels, chosen), chosen);
  },
);

/** How many labels lie in [0, classes), as a float32 scalar: RetinaNet's normalizer. */
export const countPositives = defineOp('countPositives', (operands, labels: Tensor, classes: number): Tensor => {
  const targets = operands.tensor('labels', labels, INTEGERS);
  expectNumber(operands.op, 'classes', classes, CLASSES);
  return launch(operands, (call) => {
    const values = call.input(targets);
    const count = call.allocate([], 'float32');
    native.countPositives(call.stream, values.size, classes, slot(values), slot(count));
    return Tensor.sharing(count);
  });
});
