import { invalid, unexpected } from '../runtime/errors.js';
import { strict } from '../runtime/strict.js';
import { fill } from '../tensor/copy.js';
import { FLOATS } from '../tensor/dtype.js';
import { detachedViews } from '../tensor/recording.js';
import { Tensor } from '../tensor/tensor.js';
import { allocateView, denseStrides, restride, type View } from '../tensor/view.js';

/** Dense tensors of one shape and layout; their float dtypes may differ. */
export interface Parameter {
  value: Tensor;
  grad: Tensor;
}

/** @internal Views of a detached tensor are constants, so a gradient that came through them would be lost. */
export function expectLearnable(op: string, name: string, value: unknown): View {
  const view = Tensor.viewOf(op, name, value);
  if (!FLOATS.includes(view.dtype)) throw unexpected(op, `the dtype of ${name}`, FLOATS.join(' or '), view.dtype);
  if (detachedViews.has(view))
    throw invalid(
      op,
      `expected ${name} to take a gradient, got a view from detach; pass the original, or a copy from to()`,
    );
  return view;
}

/** `value` with a zero gradient of the same dtype and layout. */
export const parameter = strict(function parameter(value: Tensor): Parameter {
  const op = 'parameter';
  const view = expectLearnable(op, 'value', value);
  const grad = allocateView(op, view.storage.place, view.shape, view.dtype, denseStrides(view));
  try {
    fill(op, grad, 0);
    return { value, grad: Tensor.sharing(grad) };
  } finally {
    grad.storage.dispose();
  }
});

/** A view of `x` that counts as a constant: no gradient flows through it. */
export const detach = strict(function detach(x: Tensor): Tensor {
  const view = Tensor.viewOf('detach', 'x', x);
  const alias = restride(view, view.shape, view.strides);
  detachedViews.add(alias);
  return Tensor.sharing(alias);
});
