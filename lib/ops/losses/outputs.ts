// The arguments that every loss kernel ends with: what to divide by, where results go, and what scales the gradient.
import type { OutputArguments } from '../../../binding/losses.js';
import { expectChoice, NON_NEGATIVE } from '../../runtime/arguments.js';
import { invalid, unexpected } from '../../runtime/errors.js';
import { type DType, NUMBERS } from '../../tensor/dtype.js';
import { contiguousStrides, sameShape, type Shape } from '../../tensor/shape.js';
import { Tensor } from '../../tensor/tensor.js';
import { denseStrides, optionalSlot, scalarSlot, slot, type View } from '../../tensor/view.js';
import type { Launch } from '../launch.js';
import type { Operands } from '../operands.js';
import type { GradRequest, Results } from './loss.js';

export type Reduction = 'mean' | 'sum' | 'none';

/** A number, one element, or one element for each sample of the batch. */
export type Normalizer = number | View;

const REDUCTIONS = ['none', 'sum', 'mean'] as const;

export function expectReduction(op: string, reduction: unknown): Reduction {
  return expectChoice(op, 'reduction', reduction, REDUCTIONS, 'mean');
}

/** What the sum is divided by, unless it is the mean's own count. `samples` is the extent of the batch dim, if any. */
export function expectNormalizer(
  operands: Operands,
  normalizer: unknown,
  reduction: Reduction,
  samples: number | undefined,
): Normalizer | undefined {
  const { op } = operands;
  if (normalizer === undefined) return reduction === 'mean' ? undefined : 1;
  if (reduction !== 'mean')
    throw invalid(op, `expected reduction to be 'mean' when a normalizer is given, got '${reduction}'`);
  if (!(normalizer instanceof Tensor) || samples === undefined)
    return operands.scalar('normalizer', normalizer, NON_NEGATIVE);
  const view = operands.tensor('normalizer', normalizer, NUMBERS);
  if (view.size !== 1 && !sameShape(view.shape, [samples]))
    throw unexpected(
      op,
      'normalizer',
      `a tensor of one element, or of shape [${samples}] for each sample's own`,
      normalizer,
    );
  return view.size === 0 ? 1 : view;
}

const samplesOf = (normalizer: Normalizer | undefined) =>
  typeof normalizer === 'object' && normalizer.size > 1 ? normalizer.size : 0;

/** The layout that a loss works in: the prediction's own, unless samples must lie apart for their normalizers. */
export function workingStrides(x: View, normalizer: Normalizer | undefined): Shape {
  const strides = denseStrides(x);
  const samples = samplesOf(normalizer);
  return samples === 0 || samples * strides[0] === x.size ? strides : contiguousStrides(x.shape);
}

/** Strides that are left out are row-major. */
export interface OutputLayout {
  /** Of the prediction and its gradient. */
  strides: Shape | undefined;
  unreducedShape: Shape;
  unreducedStrides: Shape | undefined;
  lossDType: DType;
}

/** Call it after the other inputs are declared. `x` is the prediction as the kernel reads it. */
export function prepareOutputs(
  call: Launch,
  layout: OutputLayout,
  x: View,
  normalizer: Normalizer,
  reduced: boolean,
  request: GradRequest | undefined,
): Results & { outputs: OutputArguments } {
  const { strides, unreducedShape, unreducedStrides, lossDType } = layout;
  const upstream = call.input(request?.upstream, unreducedStrides);
  const divisor = call.input(normalizer);
  const scale = call.input(request?.scale ?? 1);
  const loss = reduced ? call.allocate([], lossDType) : call.allocate(unreducedShape, lossDType, unreducedStrides);
  const grad =
    request &&
    (request.gradInPlace
      ? x
      : (call.output(request.out, { strides, inPlaceOf: x }) ?? call.allocate(x.shape, x.dtype, strides)));
  return {
    loss,
    grad,
    outputs: [
      reduced,
      samplesOf(normalizer),
      scalarSlot(divisor),
      slot(loss),
      optionalSlot(grad),
      scalarSlot(scale),
      optionalSlot(upstream),
    ],
  };
}
