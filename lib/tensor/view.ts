// A view is a tensor without a lifetime: what ops compute with, and how they describe it to the addon.
import type { OptionalSlot, Slot } from '../../binding.js';
import { native } from '../runtime/addon.js';
import type { Place } from '../runtime/device.js';
import { streamFor } from '../runtime/stream.js';
import { BYTES, type DType, DTYPE_CODES } from './dtype.js';
import { contiguousStrides, MAX_RANK, type Shape, sizeOf } from './shape.js';
import { Storage } from './storage.js';

export const CONJUGATED = 1;
export const NEGATED = 2;

export interface Layout {
  readonly shape: Shape;
  readonly strides: Shape;
  readonly size: number;
  readonly dtype: DType;
  readonly flags: number;
}

export interface View extends Layout {
  readonly storage: Storage;
  /** In elements, like the strides. */
  readonly offset: number;
}

export function makeView(
  storage: Storage,
  offset: number,
  shape: Shape,
  strides: Shape,
  dtype: DType,
  flags: number,
): View {
  return { storage, offset, shape, strides, size: sizeOf(shape), dtype, flags };
}

export function restride(view: View, shape: Shape, strides: Shape, offset = view.offset): View {
  return makeView(view.storage, offset, shape, strides, view.dtype, view.flags);
}

/** The caller disposes its storage. */
export function allocateView(
  op: string,
  place: Place,
  shape: Shape,
  dtype: DType,
  strides = contiguousStrides(shape),
): View {
  return makeView(Storage.allocate(op, place, sizeOf(shape) * BYTES[dtype]), 0, shape, strides, dtype, 0);
}

/** The contiguous elements from `start` on, given a shape. */
export function segment(view: View, start: number, shape: Shape): View {
  return restride(view, shape, contiguousStrides(shape), view.offset + start);
}

/** Whether memory holds the view's values as they are, where `strides` would put them. */
export function isLaidOut(view: View, strides: Shape): boolean {
  if (view.size === 0) return true;
  for (let dim = 0; dim < view.shape.length; dim++)
    if (view.shape[dim] !== 1 && view.strides[dim] !== strides[dim]) return false;
  return view.flags === 0;
}

/** Whether it is laid out in row-major order. */
export function isPlain({ shape, strides, size, flags }: Layout): boolean {
  if (size === 0) return true;
  for (let dim = shape.length - 1, expected = 1; dim >= 0; expected *= shape[dim--]) {
    if (shape[dim] !== 1 && strides[dim] !== expected) return false;
  }
  return flags === 0;
}

/** Strides without gaps that keep the view's order of dims in memory. */
export function denseStrides(view: View): Shape {
  if (isPlain(view) || repeatsElements(view)) return contiguousStrides(view.shape);
  const { shape, strides } = view;
  const dense = shape.slice();
  for (let dim = 0; dim < shape.length; dim++) {
    let stride = 1;
    for (let other = 0; other < shape.length; other++) {
      const isFaster = strides[other] < strides[dim] || (strides[other] === strides[dim] && other > dim);
      if (isFaster) stride *= shape[other];
    }
    dense[dim] = stride;
  }
  return dense;
}

export function repeatsElements({ shape, strides, size }: View): boolean {
  for (let dim = 0; dim < shape.length; dim++) if (strides[dim] === 0 && shape[dim] > 1) return size > 0;
  return false;
}

/** How many elements lie from the first to the last. */
export function spanOf(shape: Shape, strides: Shape): number {
  return shape.includes(0) ? 0 : shape.reduce((span, extent, dim) => span + (extent - 1) * strides[dim], 1);
}

export function addressOf(op: string, view: View): bigint {
  return native.addressOf(streamFor(op, view.storage.place), Math.min(view.size, 1), slot(view));
}

// The same in native/binding/environment.h. Slots are reused in turn, so fill them just before the call.
const SLOT_LENGTH = 5 + 2 * MAX_RANK;
const { slots } = native;
const SLOT_COUNT = slots.length / SLOT_LENGTH;
let lastSlot = 0;

export function slot({ storage, offset, dtype, flags, shape, strides }: View): Slot {
  if (++lastSlot === SLOT_COUNT) lastSlot = 0;
  const at = lastSlot * SLOT_LENGTH;
  slots[at] = storage.id;
  slots[at + 1] = offset;
  slots[at + 2] = DTYPE_CODES.get(dtype) as number;
  slots[at + 3] = flags;
  slots[at + 4] = shape.length;
  for (let dim = 0; dim < shape.length; dim++) {
    slots[at + 5 + dim] = shape[dim];
    slots[at + 5 + MAX_RANK + dim] = strides[dim];
  }
  return lastSlot as Slot;
}

export function optionalSlot(view: View | undefined): OptionalSlot {
  return view && slot(view);
}

export function scalarSlot(value: number | View): Slot {
  if (typeof value !== 'number') return slot(value);
  if (++lastSlot === SLOT_COUNT) lastSlot = 0;
  slots[lastSlot * SLOT_LENGTH] = 0;
  slots[lastSlot * SLOT_LENGTH + 1] = value;
  return lastSlot as Slot;
}
