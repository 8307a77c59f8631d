// The dtype, layout and place of a result.
import { type Gradient, PendingGradient, store } from '../../autograd/gradient.js';
import { BYTES, type DType } from '../../tensor/dtype.js';
import { contiguousStrides, type Shape } from '../../tensor/shape.js';
import { denseStrides, isLaidOut, isPlain, restride, type View } from '../../tensor/view.js';
import type { Launch } from '../launch.js';

/** The narrowest float dtype that holds the values of both. */
export function widerOf(a: DType, b: DType): DType {
  if (a === b || BYTES[a] > BYTES[b]) return a;
  return BYTES[a] < BYTES[b] ? b : 'float32';
}

/** Dense strides for `shape` that keep the view's order of dims in memory. */
export function stridesLike(view: View, shape: Shape): Shape {
  return isPlain(view) ? contiguousStrides(shape) : denseStrides(restride(view, shape, view.strides));
}

/**
 * Adds a term of the gradient's shape, which `produce` writes with these dense strides. It goes straight into a
 * parameter's `grad` where that is still empty and fits, which saves a copy.
 */
export function contribute(call: Launch, gradient: Gradient, strides: Shape, produce: (term: View) => void): void {
  const { shape, dtype } = gradient;
  const apart = () => {
    const term = call.allocate(shape, dtype, strides);
    produce(term);
    return term;
  };
  // An op's result keeps a term as it is, and may never need to add it.
  if (gradient.root instanceof PendingGradient) {
    gradient.addView(apart());
    return;
  }
  gradient.writeView((out, accumulate) => {
    if (!accumulate && out.dtype === dtype && isLaidOut(out, strides)) produce(out);
    else store(out, apart(), accumulate);
  });
}
