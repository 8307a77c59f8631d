import { expectArray, expectOptions } from '../../runtime/arguments.js';
import { show, unexpected } from '../../runtime/errors.js';
import { copy } from '../../tensor/copy.js';
import { atLeastAsWide, FLOATS } from '../../tensor/dtype.js';
import { overlaps } from '../../tensor/overlap.js';
import { slice } from '../../tensor/reshaping.js';
import { expectDim, expectWithinLimits, sameShape } from '../../tensor/shape.js';
import type { Tensor } from '../../tensor/tensor.js';
import type { View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import { resultOf } from '../launch.js';
import type { OutOptions } from './formula.js';
import { stridesLike, widerOf } from './results.js';

export interface ConcatOptions extends OutOptions {
  /**
   * The dim to join along.
   * @defaultValue 0
   */
  dim?: number;
}

/** Joins tensors that agree in every other dim. Floats give the widest dtype, and the largest tensor sets the layout. */
export const concat = defineOp('concat', (operands, tensors: readonly Tensor[], options?: ConcatOptions): Tensor => {
  const { op } = operands;
  const list = expectArray(op, 'tensors', tensors);
  if (list.length === 0) throw unexpected(op, 'tensors', 'an array of at least one Tensor', list);
  const first = operands.tensor('tensors[0]', list[0]);
  operands.atLeastDims('tensors[0]', first, 1, 'of at least one dim');
  const { dim: chosenDim = 0, out } = expectOptions(op, options, ['dim', 'out']);
  const dim = expectDim(op, 'dim', chosenDim, first.shape.length);

  let [dtype, largest, extent] = [first.dtype, first, 0];
  const parts = list.map((tensor, index) => {
    const name = `tensors[${index}]`;
    const view = index === 0 ? first : operands.tensor(name, tensor, FLOATS.includes(dtype) ? FLOATS : [dtype]);
    if (!sameShape(view.shape, first.shape.with(dim, view.shape[dim])))
      throw unexpected(op, `the shape of ${name}`, `${show(first.shape)} in all but dim ${dim}`, view.shape);
    dtype = widerOf(dtype, view.dtype);
    if (view.size > largest.size) largest = view;
    const start = extent;
    extent += view.shape[dim];
    return { view, within: (whole: View) => slice(whole, dim, start, start + view.shape[dim]) };
  });
  const shape = expectWithinLimits(op, "the result's shape", first.shape.with(dim, extent));
  const given = operands.optionalWritten('out', out, atLeastAsWide(dtype), shape);

  return launch(
    operands,
    (call) => {
      const isApart = given && !parts.some(({ view }) => overlaps(given, view));
      const target = isApart ? given : call.allocate(shape, dtype, stridesLike(largest, shape));
      for (const { view, within } of parts) copy(op, within(target), view);
      if (given && !isApart) copy(op, given, target);
      return resultOf(out, target);
    },
    (node, result) => {
      const gradients = parts.map(({ view }) => node.gradientOf(view));
      node.derive(result, (upstream) => {
        const total = upstream.totalView();
        parts.forEach(({ within }, index) => gradients[index]?.addView(within(total)));
      });
    },
  );
});
