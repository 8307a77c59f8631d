// Views of views.
import { COUNT, expectChoice, expectNumber, INTEGER } from '../runtime/arguments.js';
import { invalid, show, unexpected } from '../runtime/errors.js';
import { BYTES, type DType, DTYPES } from './dtype.js';
import { contiguousStrides, expectDim, expectShape, sameShape, type Shape, sizeOf } from './shape.js';
import { CONJUGATED, makeView, NEGATED, restride, type View } from './view.js';

/** Hands the new dims out, innermost first, over the stretches of the old ones that are evenly spaced in memory. */
function stridesFor(view: View, shape: Shape): Shape | undefined {
  if (view.size <= 1) return contiguousStrides(shape);
  const stretches: { length: number; stride: number }[] = [];
  view.shape.forEach((length, dim) => {
    if (length === 1) return;
    const stride = view.strides[dim];
    const joined = stretches.at(-1)?.stride === length * stride ? stretches.pop() : undefined;
    stretches.push({ length: length * (joined?.length ?? 1), stride });
  });
  const strides = shape.slice();
  let left = { length: 1, stride: 1 };
  for (let dim = shape.length - 1; dim >= 0; dim--) {
    if (left.length === 1) left = stretches.pop() ?? left;
    if (left.length % shape[dim] !== 0) return undefined;
    strides[dim] = left.stride;
    left = { length: left.length / shape[dim], stride: left.stride * shape[dim] };
  }
  return strides;
}

/** Undefined where it would take a copy. */
export function tryReshape(view: View, shape: Shape): View | undefined {
  const strides = stridesFor(view, shape);
  return strides && restride(view, shape, strides);
}

export function reshape(view: View, requested: Shape): View {
  const extents = expectShape('reshape', 'shape', requested, -1);
  const known = extents.filter((extent) => extent !== -1);
  const shape = extents.map((extent) => (extent === -1 ? view.size / sizeOf(known) : extent));
  if (known.length < extents.length - 1 || !shape.every(Number.isInteger) || sizeOf(shape) !== view.size) {
    throw unexpected(
      'reshape',
      'shape',
      `of ${view.size} elements like ${show(view.shape)}, with at most one -1`,
      requested,
    );
  }
  const reshaped = tryReshape(view, shape);
  if (!reshaped) {
    throw invalid(
      'reshape',
      `shape ${show(view.shape)} with strides ${show(view.strides)} cannot be viewed as ${show(shape)}; copy it with to() first`,
    );
  }
  return reshaped;
}

export function permute(view: View, dims: readonly number[]): View {
  const rank = view.shape.length;
  const order =
    Array.isArray(dims) && dims.length === rank
      ? Array.from(dims, (dim) => expectDim('permute', 'each of dims', dim, rank))
      : undefined;
  if (!order || new Set(order).size !== rank)
    throw unexpected('permute', 'dims', `each of the tensor's ${rank} dims once`, dims);
  return restride(
    view,
    order.map((dim) => view.shape[dim]),
    order.map((dim) => view.strides[dim]),
  );
}

function swapped(values: Shape, a: number, b: number): Shape {
  const copy = values.slice();
  copy[a] = values[b];
  copy[b] = values[a];
  return copy;
}

export function transpose(view: View, dim0 = -2, dim1 = -1): View {
  const a = expectDim('transpose', 'dim0', dim0, view.shape.length);
  const b = expectDim('transpose', 'dim1', dim1, view.shape.length);
  return restride(view, swapped(view.shape, a, b), swapped(view.strides, a, b));
}

export function slice(view: View, along: number, start: number, end?: number, step?: number): View {
  const dim = expectDim('slice', 'dim', along, view.shape.length);
  const extent = view.shape[dim];
  const clamp = (index: number) => (index < 0 ? Math.max(index + extent, 0) : Math.min(index, extent));
  const first = clamp(expectNumber('slice', 'start', start, INTEGER));
  const last = clamp(expectNumber('slice', 'end', end, INTEGER, extent));
  const pace = expectNumber('slice', 'step', step, COUNT, 1);
  const length = Math.max(0, Math.ceil((last - first) / pace));
  const stride = view.strides[dim];
  return restride(
    view,
    view.shape.with(dim, length),
    view.strides.with(dim, length > 1 ? stride * pace : stride),
    view.offset + first * stride,
  );
}

export function broadcast(op: string, name: string, view: View, shape: Shape): View {
  if (sameShape(view.shape, shape)) return view;
  const added = shape.length - view.shape.length;
  const strides = shape.slice();
  let fits = added >= 0;
  for (let dim = 0; fits && dim < shape.length; dim++) {
    const own = dim < added ? 1 : view.shape[dim - added];
    fits = own === 1 || own === shape[dim];
    strides[dim] = dim >= added && own === shape[dim] ? view.strides[dim - added] : 0;
  }
  if (!fits) throw unexpected(op, `the shape of ${name}`, `one that broadcasts to ${show(shape)}`, view.shape);
  return restride(view, shape, strides);
}

export function expand(view: View, requested: Shape): View {
  const extents = expectShape('expand', 'shape', requested, -1);
  const shape = extents.map((extent, dim) => (extent === -1 ? (view.shape.at(dim - extents.length) ?? -1) : extent));
  return broadcast('expand', 'the tensor', view, expectShape('expand', 'shape', shape));
}

export function reinterpret(view: View, requested: DType): View {
  const dtype = expectChoice('view', 'dtype', requested, DTYPES);
  if (BYTES[dtype] !== BYTES[view.dtype])
    throw unexpected('view', 'dtype', `${BYTES[view.dtype]} bytes wide like ${view.dtype}`, dtype);
  if (view.flags !== 0 && dtype !== view.dtype)
    throw invalid('view', 'a lazily conjugated or negated tensor has no bits to view; copy it with to() first');
  return makeView(view.storage, view.offset, view.shape, view.strides, dtype, view.flags);
}

export function conjugate(view: View): View {
  if (view.dtype !== 'complex64') return view;
  return makeView(view.storage, view.offset, view.shape, view.strides, view.dtype, view.flags ^ CONJUGATED);
}

export function component(view: View, which: 'real' | 'imag'): View {
  const imaginary = which === 'imag';
  if (view.dtype !== 'complex64') {
    if (imaginary) throw unexpected(which, "the tensor's dtype", 'complex64', view.dtype);
    return view;
  }
  const flags = imaginary && view.flags & CONJUGATED ? NEGATED : 0;
  return makeView(
    view.storage,
    2 * view.offset + Number(imaginary),
    view.shape,
    view.strides.map((stride) => 2 * stride),
    'float32',
    flags,
  );
}

/** A plain complex view as its floats, and any other as it is. */
export function asReals(view: View): View {
  return view.dtype === 'complex64'
    ? makeView(view.storage, 2 * view.offset, [2 * view.size], [1], 'float32', 0)
    : view;
}
