// The arithmetic that summing gradients takes, on views.
import { native } from '../runtime/addon.js';
import { codesOf } from '../runtime/enums.js';
import { streamFor } from '../runtime/stream.js';
import { copy, withPlain, withTemporary } from './copy.js';
import { wideOf } from './dtype.js';
import { sizeOf } from './shape.js';
import { scalarSlot, segment, slot, type View } from './view.js';

const ADD = codesOf('Arithmetic', ['add']).add;

/** out = a + b, for floats of one shape and device. `out` may coincide with either. */
export function addInto(op: string, out: View, a: View, b: View): void {
  if (out.size > 0)
    native.elementwise(streamFor(op, out.storage.place), ADD, slot(out), slot(a), slot(b), scalarSlot(0));
}

/** Sums `x` over the dims along which `out` broadcasts to it. Both are floats on one device, with any strides. */
export function sumInto(op: string, out: View, x: View, accumulate: boolean): void {
  const { place } = out.storage;
  const added = x.shape.length - out.shape.length;
  const dim = x.shape.findIndex((extent, i) => extent !== (out.shape[i - added] ?? 1));
  withPlain(op, x, x.dtype, (plain) => {
    if (dim < 0) {
      const total = segment(plain, 0, out.shape);
      if (accumulate) addInto(op, out, out, total);
      else copy(op, out, total);
      return;
    }
    withTemporary(op, place, x.shape.with(dim, 1), wideOf(x.dtype), (partial) => {
      const [outer, inner] = [x.shape.slice(0, dim), x.shape.slice(dim + 1)].map(sizeOf);
      native.sum(streamFor(op, place), outer, x.shape[dim], inner, slot(plain), slot(partial), false);
      sumInto(op, out, partial, accumulate);
    });
  });
}
