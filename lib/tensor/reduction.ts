// Plans a reduction of any dims of any view. The kernels reduce the middle dim of [outer, length, inner].
import { native } from '../runtime/addon.js';
import { codesOf } from '../runtime/enums.js';
import { streamFor } from '../runtime/stream.js';
import { copy, fill, withTemporary } from './copy.js';
import { type DType, wideOf } from './dtype.js';
import { overlaps } from './overlap.js';
import type { Shape } from './shape.js';
import { denseStrides, isLaidOut, isPlain, repeatsElements, restride, slot, type View } from './view.js';

export const REDUCERS = codesOf('Reducer', ['sum', 'mean', 'max', 'min', 'argmax', 'argmin']);
export type Reducer = keyof typeof REDUCERS;

/** Up to so many partial results, dims on both sides of a kept one are reduced in one call. */
const MOST_REPEATED_RESULTS = 2 ** 16;

/** Neighbours in memory that act as one dim. */
interface Run {
  dims: number[];
  length: number;
  stride: number;
  factorStride: number;
}

const NO_RUN: Run = { dims: [], length: 1, stride: 1, factorStride: 1 };

/** The dims of `x` that `kept` keeps and those that it shrinks to 1, each from the slowest in memory to the fastest. */
export function runsOf(x: View, kept: Shape, factor = x): [kept: Run[], reduced: Run[]] {
  const order: number[] = [];
  for (let dim = 0; dim < kept.length; dim++) if (x.shape[dim] > 1) order.push(dim);
  order.sort((a, b) => x.strides[b] - x.strides[a]);
  const runs: [Run[], Run[]] = [[], []];
  for (const dim of order) {
    const [own, length, stride] = [runs[kept[dim] === 1 ? 1 : 0], x.shape[dim], x.strides[dim]];
    const last = own.at(-1);
    const factorStride = factor.strides[dim];
    if (last?.stride === length * stride && last.factorStride === length * factorStride) {
      last.dims.push(dim);
      last.length *= length;
      last.stride = stride;
      last.factorStride = factorStride;
    } else {
      own.push({ dims: [dim], length, stride, factorStride });
    }
  }
  return runs;
}

/** The run to reduce first, which leaves the least for the other passes. */
export const longestRunOf = (runs: Run[]): Run => runs.reduce((a, b) => (a.length > b.length ? a : b), NO_RUN);

/** Dense strides for `shape` that order its dims as the runs do. */
function stridesOf(runs: Run[], shape: Shape): Shape {
  const strides = shape.map(() => 1);
  for (let run = runs.length - 1, stride = 1; run >= 0; run--) {
    const { dims } = runs[run];
    for (let i = dims.length - 1; i >= 0; stride *= shape[dims[i--]]) strides[dims[i]] = stride;
  }
  return strides;
}

function withDense(op: string, x: View, shape: Shape, strides: Shape, dtype: DType, use: (view: View) => void): void {
  withTemporary(op, x.storage.place, shape, dtype, (temporary) => {
    use(restride(temporary, shape, strides));
  });
}

const isInSameOrder = (a: View, b: View) => isLaidOut(restride(a, a.shape, denseStrides(a)), denseStrides(b));

/** Lends `use` a copy of the view with these dense strides. */
function withCopy(op: string, view: View, strides: Shape, use: (view: View) => void): void {
  withDense(op, view, view.shape, strides, view.dtype, (dense) => {
    copy(op, dense, view);
    use(dense);
  });
}

/**
 * Does the common case with no planning, and says whether it was one: row-major views, and reduced dims side by side,
 * perhaps after some leading ones.
 * `kept` is x's shape with 1 for each reduced dim, and `out` may have any shape of that size.
 */
export function tryPlainReduction(
  op: string,
  reducer: Reducer,
  out: View,
  kept: Shape,
  x: View,
  accumulate: boolean,
): boolean {
  if (x.size === 0 || !isPlain(x) || !isPlain(out) || overlaps(out, x)) return false;
  let repeats = 1;
  let outer = 1;
  let length = 1;
  let inner = 1;
  for (let dim = 0; dim < kept.length; dim++) {
    const extent = x.shape[dim];
    if (kept[dim] === extent) {
      if (length > 1) inner *= extent;
      else outer *= extent;
    } else if (inner === 1) {
      length *= extent;
    } else if (repeats * outer === 1 && length * out.size <= MOST_REPEATED_RESULTS) {
      repeats = length;
      outer = inner;
      length = extent;
      inner = 1;
    } else {
      return false;
    }
  }
  if (length === 1) inner = out.size;
  const stream = streamFor(op, x.storage.place);
  native.reduce(
    stream,
    REDUCERS[reducer],
    (repeats * out.size) / inner,
    length,
    inner,
    length * inner,
    inner,
    slot(x),
    repeats,
    slot(out),
    accumulate,
  );
  return true;
}

/**
 * Reduces the dims of `x` in which `out`, of the same rank, has extent 1. Both may have any strides, and may overlap.
 * Only a sum or mean may be of nothing, and indices are of one dim. A sum may be of the products of `x` and a `factor`
 * of its shape and dtype.
 */
export function reduceInto(op: string, reducer: Reducer, out: View, x: View, accumulate: boolean, factor?: View): void {
  if (!factor && tryPlainReduction(op, reducer, out, out.shape, x, accumulate)) return;
  if (x.size === 0) {
    if (!accumulate) fill(op, out, reducer === 'mean' ? NaN : 0);
    return;
  }
  const retryOnCopy = (view: View, strides: Shape) => {
    withCopy(op, view, strides, (dense) => {
      reduceInto(op, reducer, out, view === x ? dense : x, accumulate, view === factor ? dense : factor);
    });
  };
  if (x.flags !== 0 || (factor && repeatsElements(x))) {
    retryOnCopy(x, denseStrides(factor ?? x));
    return;
  }
  if (factor && (factor.flags !== 0 || repeatsElements(factor) || !isInSameOrder(factor, x))) {
    retryOnCopy(factor, denseStrides(x));
    return;
  }
  const [kept, reduced] = runsOf(x, out.shape, factor);
  if (reduced.length > 1) {
    const { dims } = longestRunOf(reduced);
    const shape = x.shape.map((extent, dim) => (dims.includes(dim) ? 1 : extent));
    const dtype = out.dtype === 'float64' ? out.dtype : wideOf(x.dtype);
    withDense(op, x, shape, stridesOf(runsOf(x, shape)[0], shape), dtype, (partial) => {
      reduceInto(op, reducer, partial, x, false, factor);
      reduceInto(op, reducer, out, partial, accumulate);
    });
    return;
  }
  const hasInner = kept.at(-1)?.stride === 1 && kept.at(-1)?.factorStride === 1;
  if (kept.length > (hasInner ? 2 : 1)) {
    const strides = denseStrides(x);
    retryOnCopy(factor && isLaidOut(x, strides) ? factor : x, strides);
    return;
  }
  const strides = stridesOf(kept, out.shape);
  if (!isLaidOut(out, strides) || overlaps(out, x) || (factor && overlaps(out, factor))) {
    withDense(op, x, out.shape, strides, out.dtype, (staged) => {
      if (accumulate) copy(op, staged, out);
      reduceInto(op, reducer, staged, x, accumulate, factor);
      copy(op, out, staged);
    });
    return;
  }
  const inner = hasInner ? (kept.pop() as Run) : NO_RUN;
  const [outer, along] = [kept.at(0) ?? NO_RUN, reduced.at(0) ?? NO_RUN];
  const stream = streamFor(op, x.storage.place);
  const shared = [
    stream,
    REDUCERS[reducer],
    outer.length,
    along.length,
    inner.length,
    outer.stride,
    along.stride,
    slot(x),
  ] as const;
  if (factor)
    native.sumProducts(...shared, outer.factorStride, along.factorStride, slot(factor), slot(out), accumulate);
  else native.reduce(...shared, 1, slot(out), accumulate);
}
