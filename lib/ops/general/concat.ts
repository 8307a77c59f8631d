import { native } from '../../runtime/addon.js';
import { expectArray, expectOptions } from '../../runtime/arguments.js';
import { show, unexpected } from '../../runtime/errors.js';
import { copy } from '../../tensor/copy.js';
import { atLeastAsWide, FLOATS } from '../../tensor/dtype.js';
import { overlaps } from '../../tensor/overlap.js';
import { expectDim, expectWithinLimits, type Shape } from '../../tensor/shape.js';
import type { Tensor } from '../../tensor/tensor.js';
import { restride, slot, type View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import { type Launch, resultOf } from '../launch.js';
import type { OutOptions } from './formula.js';
import { stridesLike, widerOf } from './results.js';

export interface ConcatOptions extends OutOptions {
  /**
   * The dim to join along.
   * @defaultValue 0
   */
  dim?: number;
}

// The most that one call of the addon takes. The same in native/core/ops/copy.h.
const MOST_PARTS = 16;

function agreeBesides(dim: number, a: Shape, b: Shape): boolean {
  for (let at = 0; at < a.length; at++) if (at !== dim && a[at] !== b[at]) return false;
  return a.length === b.length;
}

function withExtent(shape: Shape, dim: number, extent: number): Shape {
  const changed = shape.slice();
  changed[dim] = extent;
  return changed;
}

function section(whole: View, dim: number, start: number, extent: number): View {
  if (extent === whole.shape[dim]) return whole;
  return restride(
    whole,
    withExtent(whole.shape, dim, extent),
    whole.strides,
    whole.offset + start * whole.strides[dim],
  );
}

function join(call: Launch, whole: View, dim: number, parts: View[]): void {
  if (whole.size === 0) return;
  for (let next = 0, start = 0, end = 0; end < whole.shape[dim]; start = end) {
    const slots = [];
    for (; next < parts.length && slots.length < MOST_PARTS; next++) {
      if (parts[next].size > 0) slots.push(slot(parts[next]));
      end += parts[next].shape[dim];
    }
    native.concat(call.stream, slot(section(whole, dim, start, end - start)), dim, ...slots);
  }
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

  const parts = [first];
  let dtype = first.dtype;
  let largest = first;
  let extent = first.shape[dim];
  for (let index = 1; index < list.length; index++) {
    const name = `tensors[${index}]`;
    const part = operands.tensor(name, list[index], FLOATS.includes(dtype) ? FLOATS : [dtype]);
    if (!agreeBesides(dim, part.shape, first.shape))
      throw unexpected(op, `the shape of ${name}`, `${show(first.shape)} in all but dim ${dim}`, part.shape);
    dtype = widerOf(dtype, part.dtype);
    if (part.size > largest.size) largest = part;
    extent += part.shape[dim];
    parts.push(part);
  }
  const shape = expectWithinLimits(op, "the result's shape", withExtent(first.shape, dim, extent));
  const given = out === undefined ? undefined : operands.written('out', out, atLeastAsWide(dtype), shape);

  return launch(
    operands,
    (call) => {
      const isApart = given && !parts.some((part) => overlaps(given, part));
      const target = isApart ? given : call.allocate(shape, dtype, stridesLike(largest, shape));
      join(call, target, dim, parts);
      if (given && !isApart) copy(op, given, target);
      return resultOf(out, target);
    },
    (node, result) => {
      const gradients = parts.map((part) => node.gradientOf(part));
      node.derive(result, (upstream) => {
        const total = upstream.totalView();
        let start = 0;
        parts.forEach(({ shape }, index) => {
          gradients[index]?.addView(section(total, dim, start, shape[dim]));
          start += shape[dim];
        });
      });
    },
  );
});
