// Losses that compare each element of a prediction with the same element of a target.
import type { PairArguments } from '../../../binding/losses.js';
import type { DType } from '../../tensor/dtype.js';
import type { Shape } from '../../tensor/shape.js';
import { optionalSlot, restride, slot, type View } from '../../tensor/view.js';
import type { Launch } from '../launch.js';
import type { Pass } from './loss.js';
import { type Normalizer, prepareOutputs } from './outputs.js';

export interface Pair {
  x: View;
  target: View;
  /** Broadcast to their shape. */
  weight: View | undefined;
  normalizer: Normalizer;
  /** The layout that the kernel works in. */
  strides: Shape;
  lossDType: DType;
}

/**
 * The kernel repeats each weight `run` times, and all `count` of them over and over. That covers a weight which varies
 * along dims that are neighbours in memory, such as [N, A, 1] or [C, 1, 1]. Any other is copied out in full.
 */
function stageWeight(
  call: Launch,
  weight: View | undefined,
  strides: Shape,
): { run: number; count: number; values?: View } {
  if (!weight || weight.size === 0) return { run: 1, count: 1 };
  const varies = weight.shape.map((extent, dim) => extent > 1 && weight.strides[dim] !== 0);
  const distinct = restride(
    weight,
    weight.shape.map((extent, dim) => (varies[dim] ? extent : 1)),
    weight.strides,
  );
  const run = Math.min(weight.size, ...strides.filter((_, dim) => varies[dim]));
  if (strides.some((stride, dim) => varies[dim] && stride * weight.shape[dim] > run * distinct.size))
    return { run: 1, count: weight.size, values: call.input(weight, strides) };
  const packed = strides.map((stride, dim) => (varies[dim] ? stride / run : 1));
  return { run, count: distinct.size, values: call.input(distinct, packed) };
}

/** Bools are multi-label targets, which kernels read as floats. */
export function stageTargets(call: Launch, targets: View, strides: Shape | undefined): View {
  return targets.dtype === 'bool' ? call.copyOf(targets, strides, 'float16') : call.input(targets, strides);
}

export function pairPass(
  { x, target, weight, normalizer, strides, lossDType }: Pair,
  queue: (pair: PairArguments) => void,
): Pass {
  const layout = { strides, unreducedShape: x.shape, unreducedStrides: strides, lossDType };
  return (call, reduced, request) => {
    const values = call.input(x, strides);
    const targets = stageTargets(call, target, strides);
    const { run, count, values: weights } = stageWeight(call, weight, strides);
    const results = prepareOutputs(call, layout, values, normalizer, reduced, request);
    queue([call.stream, x.size, slot(values), slot(targets), run, count, optionalSlot(weights), ...results.outputs]);
    return results;
  };
}
