import type { FocalArguments } from '../../../binding/losses.js';
import { native } from '../../runtime/addon.js';
import {
  expectChoice,
  expectNumber,
  expectOptions,
  FINITE,
  FRACTION,
  integersIn,
  NON_NEGATIVE,
} from '../../runtime/arguments.js';
import { invalid, unexpected } from '../../runtime/errors.js';
import { FLOATS, INTEGERS, wideOf } from '../../tensor/dtype.js';
import { type Scalar, Tensor } from '../../tensor/tensor.js';
import { optionalSlot, scalarSlot, slot } from '../../tensor/view.js';
import { launch } from '../gateway.js';
import { resultOf } from '../launch.js';
import { Operands } from '../operands.js';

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

export interface GradOptions {
  /** The upstream gradient or loss scale (1); under 'none' also a tensor of the loss's shape. It scales `grad` only. */
  gradOutput?: Scalar;
  /** Where the gradient goes; may be the logits themselves. */
  out?: Tensor;
}

const CLASSES = integersIn(1, 2 ** 30);
const REDUCTIONS = ['none', 'sum', 'mean'] as const;
const INPUTS = ['logits', 'probabilities'] as const;

function defineLoss(op: string, kind: 'sigmoid' | 'softmax', withGrad: boolean) {
  const sigmoid = kind === 'sigmoid';
  const known = [
    'gamma',
    'alpha',
    'reduction',
    'weight',
    'normalizer',
    ...(sigmoid ? [] : ['input']),
    ...(withGrad ? ['gradOutput', 'out'] : []),
  ];

  return (logits: Tensor, labels: Tensor, options: (SoftmaxFocalOptions & GradOptions) | undefined) => {
    const operands = new Operands(op);
    const scores = operands.tensor('logits', logits, FLOATS);
    operands.atLeastDims('logits', scores, 1, '[..., classes]');
    const classes = expectNumber(op, 'the last dim of logits', scores.shape.at(-1), CLASSES);
    const targets = operands.tensor('labels', labels, INTEGERS, scores.shape.slice(0, -1));

    const chosen = expectOptions(op, options, known);
    const gamma = expectNumber(op, 'gamma', chosen.gamma, NON_NEGATIVE, 2);
    const alpha = expectNumber(op, 'alpha', chosen.alpha, sigmoid ? FRACTION : NON_NEGATIVE, 0.25);
    const reduction = expectChoice(op, 'reduction', chosen.reduction, REDUCTIONS, 'mean');
    const givenProbabilities = expectChoice(op, 'input', chosen.input, INPUTS, 'logits') === 'probabilities';
    const weight = operands.optional('weight', chosen.weight, FLOATS);
    if (
      weight &&
      (weight.shape.length !== 1 || (weight.size !== classes && !(sigmoid && weight.size === classes + 1)))
    ) {
      throw unexpected(
        op,
        'the shape of weight',
        sigmoid ? `[${classes}] or [${classes + 1}]` : `[${classes}]`,
        weight.shape,
      );
    }
    if (chosen.normalizer !== undefined && reduction !== 'mean') {
      throw invalid(op, `expected reduction to be 'mean' when a normalizer is given, got '${reduction}'`);
    }
    const normalizer = operands.scalar(
      'normalizer',
      chosen.normalizer,
      NON_NEGATIVE,
      reduction === 'mean' ? targets.size : 1,
    );

    const reduced = reduction !== 'none';
    const lossShape = reduced ? [] : sigmoid ? scores.shape : targets.shape;
    const perLoss =
      !reduced && chosen.gradOutput instanceof Tensor && Tensor.viewOf(op, 'gradOutput', chosen.gradOutput).size !== 1;
    const upstream = perLoss ? operands.tensor('gradOutput', chosen.gradOutput, FLOATS, lossShape) : undefined;
    const gradScale = perLoss ? 1 : operands.scalar('gradOutput', chosen.gradOutput, FINITE, 1);
    const out = operands.optionalWritten('out', chosen.out, [scores.dtype], scores.shape);

    return launch(operands, (call) => {
      const [x, y, weights, upstreams] = [
        call.input(scores),
        call.input(targets),
        call.input(weight),
        call.input(upstream),
      ];
      const [divisor, scale] = [call.input(normalizer), call.input(gradScale)];
      const loss = call.allocate(lossShape, wideOf(scores.dtype));
      const grad = withGrad
        ? (call.output(out, { inPlaceOf: x }) ?? call.allocate(scores.shape, scores.dtype))
        : undefined;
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
      return { loss: Tensor.sharing(loss), grad: grad && resultOf(chosen.out, grad) };
    });
  };
}

const sigmoidLoss = defineLoss('sigmoidFocalLoss', 'sigmoid', false);
const softmaxLoss = defineLoss('softmaxFocalLoss', 'softmax', false);
const sigmoidLossWithGrad = defineLoss('sigmoidFocalLossWithGrad', 'sigmoid', true);
const softmaxLossWithGrad = defineLoss('softmaxFocalLossWithGrad', 'softmax', true);

/**
 * RetinaNet's loss. `logits` is [..., classes] and `labels` [...] of any integer dtype. The label `classes` means
 * background, and a negative one ignores its row. Unreduced, the loss has the logits' shape.
 */
export function sigmoidFocalLoss(logits: Tensor, labels: Tensor, options?: FocalOptions): Tensor {
  return sigmoidLoss(logits, labels, options).loss;
}

/**
 * Focal cross entropy. `logits` is [..., classes] and `labels` [...] of any integer dtype. A negative label ignores its
 * row. Unreduced, the loss has the labels' shape.
 */
export function softmaxFocalLoss(logits: Tensor, labels: Tensor, options?: SoftmaxFocalOptions): Tensor {
  return softmaxLoss(logits, labels, options).loss;
}

/** `sigmoidFocalLoss` and the logits' gradient, in one pass over the logits. */
export function sigmoidFocalLossWithGrad(
  logits: Tensor,
  labels: Tensor,
  options?: FocalOptions & GradOptions,
): { loss: Tensor; grad: Tensor } {
  return sigmoidLossWithGrad(logits, labels, options) as { loss: Tensor; grad: Tensor };
}

/** `softmaxFocalLoss` and the logits' gradient, in one pass over the logits. */
export function softmaxFocalLossWithGrad(
  logits: Tensor,
  labels: Tensor,
  options?: SoftmaxFocalOptions & GradOptions,
): { loss: Tensor; grad: Tensor } {
  return softmaxLossWithGrad(logits, labels, options) as { loss: Tensor; grad: Tensor };
}

/** How many labels lie in [0, classes), as a float32 scalar: RetinaNet's normalizer. */
export function countPositives(labels: Tensor, classes: number): Tensor {
  const operands = new Operands('countPositives');
  const targets = operands.tensor('labels', labels, INTEGERS);
  expectNumber(operands.op, 'classes', classes, CLASSES);
  return launch(operands, (call) => {
    const values = call.input(targets);
    const count = call.allocate([], 'float32');
    native.countPositives(call.stream, values.size, classes, slot(values), slot(count));
    return Tensor.sharing(count);
  });
}
