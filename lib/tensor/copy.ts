// Plans a copy between any two views.
import { native } from '../runtime/addon.js';
import type { Place } from '../runtime/device.js';
import { invalid, show } from '../runtime/errors.js';
import { streamFor } from '../runtime/stream.js';
import type { DType } from './dtype.js';
import { coincide, overlaps } from './overlap.js';
import { recording } from './recording.js';
import { broadcast } from './reshaping.js';
import type { Shape } from './shape.js';
import { allocateView, isPlain, repeatsElements, restride, slot, type View } from './view.js';

/** Every destination that a user names goes through here. */
export function expectWritable(op: string, name: string, view: View): void {
  if (repeatsElements(view)) {
    throw invalid(
      op,
      `expected ${name} to hold each element once, got shape ${show(view.shape)} with strides ${show(view.strides)}`,
    );
  }
  recording.active?.expectUnrecorded(op, name, view);
  view.storage.noteWrite();
}

/** Lends `use` a contiguous temporary. */
export function withTemporary<T>(op: string, place: Place, shape: Shape, dtype: DType, use: (temporary: View) => T): T {
  const temporary = allocateView(op, place, shape, dtype);
  try {
    return use(temporary);
  } finally {
    temporary.storage.dispose();
  }
}

/** Lends `use` the view's values as `dtype` in row-major order, copying them only if need be. */
export function withPlain<T>(op: string, view: View, dtype: DType, use: (plain: View) => T): T {
  if (view.dtype === dtype && isPlain(view)) return use(view);
  return withTemporary(op, view.storage.place, view.shape, dtype, (temporary) => {
    copy(op, temporary, view);
    return use(temporary);
  });
}

export function fill(op: string, destination: View, value: number): void {
  if (destination.size > 0) native.fill(streamFor(op, destination.storage.place), slot(destination), value);
}

/** `source` broadcasts to `destination`, which holds each element once. */
export function copy(op: string, destination: View, source: View): void {
  const spread = broadcast(op, 'source', source, destination.shape);
  if (destination.size === 0) return;
  const { place } = destination.storage;
  if (source.storage.place === place && !overlaps(destination, source)) {
    native.copy(streamFor(op, place), slot(destination), slot(spread));
  } else if (!coincide(destination, spread)) {
    copyThroughStaging(op, destination, spread);
  }
}

/** For a source on another device, or one that the copy would overwrite. Repeated elements travel once. */
function copyThroughStaging(op: string, destination: View, source: View): void {
  const { place } = destination.storage;
  const distinct = restride(
    source,
    source.shape.map((extent, dim) => (source.strides[dim] === 0 ? 1 : extent)),
    source.strides,
  );
  const remote = source.storage.place !== place;
  const bring = (target: View) => {
    if (!remote) {
      copy(op, target, distinct);
      return;
    }
    withPlain(op, distinct, distinct.dtype, (plain) => {
      native.transfer(streamFor(op, place), streamFor(op, plain.storage.place), plain.size, slot(target), slot(plain));
    });
  };
  if (remote && destination.dtype === source.dtype && destination.size === distinct.size && isPlain(destination)) {
    bring(destination);
    return;
  }
  withTemporary(op, place, distinct.shape, distinct.dtype, (staged) => {
    bring(staged);
    copy(op, destination, staged);
  });
}
