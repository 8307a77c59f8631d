// Plans a reduction of any dims of any view. The kernels reduce the middle dim of [outer, length, inner].
import { native } from '../runtime/addon.js';
import { codesOf } from '../runtime/enums.js';
import { streamFor } from '../runtime/stream.js';
import { copy, fill, withPlain, withTemporary } from './copy.js';
import { type DType, wideOf } from './dtype.js';
import { overlaps } from './overlap.js';
import type { Shape } from './shape.js';
import { denseStrides, isLaidOut, isPlain, restride, slot, type View } from './view.js';

const REDUCERS = codesOf('Reducer', ['sum', 'mean', 'max', 'min', 'argmax', 'argmin']);
export type Reducer = keyof typeof REDUCERS;

/** Neighbours in memory that act as one dim. */
interface Run {
  dims: number[];
  length: number;
  stride: number;
}

const NO_RUN: Run = { dims: [], length: 1, stride: 1 };

/** The dims of `x` that `kept` keeps and those that it shrinks to 1, each from the slowest in memory to the fastest. */
function runsOf(x: View, kept: Shape): [kept: Run[], reduced: Run[]] {
  const order: number[] = [];
  for (let dim = 0; dim < kept.length; dim++) if (x.shape[dim] > 1) order.push(dim);
  order.sort((a, b) => x.strides[b] - x.strides[a]);
  const runs: [Run[], Run[]] = [[], []];
  for (const dim of order) {
    const [own, length, stride] = [runs[kept[dim] === 1 ? 1 : 0], x.shape[dim], x.strides[dim]];
    const last = own.at(-1);
    if (last?.stride === length * stride) {
      last.dims.push(dim);
      last.length *= length;
      last.stride = stride;
    } else {
      own.push({ dims: [dim], length, stride });
    }
  }
  return runs;
}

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

/**
 * Does the common case with no planning, and says whether it was one: row-major views, and reduced dims side by side.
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
  let length = 1;
  let inner = 1;
  for (let dim = 0; dim < kept.length; dim++) {
    if (kept[dim] === x.shape[dim]) {
      if (length > 1) inner *= kept[dim];
    } else if (inner === 1) {
      length *= x.shape[dim];
    } else {
      return false;
    }
  }
  if (length === 1) inner = out.size;
  const stream = streamFor(op, x.storage.place);
  native.reduce(
    stream,
    REDUCERS[reducer],
    out.size / inner,
    length,
    inner,
    length * inner,
    inner,
    slot(x),
    slot(out),
    accumulate,
  );
  return true;
}

/**
 * Reduces the dims of `x` in which `out`, of the same rank, has extent 1. Both may have any strides, and may overlap.
 * Only a sum or mean may be of nothing, and indices are of one dim.
 */
export function reduceInto(op: string, reducer: Reducer, out: View, x: View, accumulate: boolean): void {
  if (tryPlainReduction(op, reducer, out, out.shape, x, accumulate)) return;
  if (x.size === 0) {
    if (!accumulate) fill(op, out, reducer === 'mean' ? NaN : 0);
    return;
  }
  if (x.flags !== 0) {
    withPlain(op, x, x.dtype, (plain) => {
      reduceInto(op, reducer, out, plain, accumulate);
    });
    return;
  }
  const [kept, reduced] = runsOf(x, out.shape);
  if (reduced.length > 1) {
    // The longest run goes first, which leaves the least for the other passes.
    const { dims } = reduced.reduce((a, b) => (a.length > b.length ? a : b));
    const shape = x.shape.map((extent, dim) => (dims.includes(dim) ? 1 : extent));
    const dtype = out.dtype === 'float64' ? out.dtype : wideOf(x.dtype);
    withDense(op, x, shape, stridesOf(runsOf(x, shape)[0], shape), dtype, (partial) => {
      reduceInto(op, reducer, partial, x, false);
      reduceInto(op, reducer, out, partial, accumulate);
    });
    return;
  }
  const hasInner = kept.at(-1)?.stride === 1;
  if (kept.length > (hasInner ? 2 : 1)) {
    withDense(op, x, x.shape, denseStrides(x), x.dtype, (dense) => {
      copy(op, dense, x);
      reduceInto(op, reducer, out, dense, accumulate);
    });
    return;
  }
  const strides = stridesOf(kept, out.shape);
  if (!isLaidOut(out, strides) || overlaps(out, x)) {
    withDense(op, x, out.shape, strides, out.dtype, (staged) => {
      if (accumulate) copy(op, staged, out);
      reduceInto(op, reducer, staged, x, accumulate);
      copy(op, out, staged);
    });
    return;
  }
  const inner = hasInner ? (kept.pop() as Run) : NO_RUN;
  const [outer, along] = [kept.at(0) ?? NO_RUN, reduced.at(0) ?? NO_RUN];
  native.reduce(
    streamFor(op, x.storage.place),
    REDUCERS[reducer],
    outer.length,
    along.length,
    inner.length,
    outer.stride,
    along.stride,
    slot(x),
    slot(out),
    accumulate,
  );
}
