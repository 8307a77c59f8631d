// The dtype and layout of a result.
import { BYTES, type DType } from '../../tensor/dtype.js';
import { contiguousStrides, type Shape } from '../../tensor/shape.js';
import { denseStrides, isPlain, restride, type View } from '../../tensor/view.js';

/** The narrowest float dtype that holds the values of both. */
export function widerOf(a: DType, b: DType): DType {
  if (a === b || BYTES[a] > BYTES[b]) return a;
  return BYTES[a] < BYTES[b] ? b : 'float32';
}

/** Dense strides for `shape` that keep the view's order of dims in memory. */
export function stridesLike(view: View, shape: Shape): Shape {
  return isPlain(view) ? contiguousStrides(shape) : denseStrides(restride(view, shape, view.strides));
}
