import { unexpected } from '../runtime/errors.js';

export type Shape = readonly number[];

export const MAX_RANK = 8;

export function sizeOf(shape: Shape): number {
  let size = 1;
  for (let dim = shape.length - 1; dim >= 0; dim--) size *= shape[dim];
  return size;
}

export function sameShape(a: Shape, b: Shape): boolean {
  if (a.length !== b.length) return false;
  for (let dim = 0; dim < a.length; dim++) if (a[dim] !== b[dim]) return false;
  return true;
}

export function contiguousStrides(shape: Shape): Shape {
  const strides = shape.slice();
  for (let dim = shape.length - 1, stride = 1; dim >= 0; dim--) {
    strides[dim] = stride;
    stride *= shape[dim] || 1;
  }
  return strides;
}

/** Whether every product of the extents is an exact number. */
export function isCountable(shape: Shape): boolean {
  let bound = 1;
  for (const extent of shape) bound *= Math.abs(extent) || 1;
  return bound <= Number.MAX_SAFE_INTEGER;
}

/** For a shape made of others' extents. */
export function expectWithinLimits(op: string, name: string, shape: Shape): Shape {
  if (shape.length > MAX_RANK) throw unexpected(op, name, `of up to ${MAX_RANK} dims`, shape);
  if (!isCountable(shape)) throw unexpected(op, name, 'of fewer than 2^53 elements', shape);
  return shape;
}

/** Returns a copy, which the caller can no longer change. */
export function expectShape(op: string, name: string, shape: unknown, lowest = 0): Shape {
  const copy: unknown[] | undefined = Array.isArray(shape) && shape.length <= MAX_RANK ? Array.from(shape) : undefined;
  if (!copy?.every((extent) => Number.isSafeInteger(extent) && (extent as number) >= lowest)) {
    throw unexpected(op, name, `an array of up to ${MAX_RANK} integers of at least ${lowest}`, shape);
  }
  return expectWithinLimits(op, name, copy as Shape);
}

/** A negative dim counts from the end. */
export function expectDim(op: string, name: string, dim: unknown, rank: number): number {
  if (typeof dim !== 'number' || !Number.isInteger(dim) || dim < -rank || dim >= rank) {
    throw unexpected(op, name, `one of the tensor's ${rank} dims`, dim);
  }
  return dim < 0 ? dim + rank : dim;
}

/** The shape that both broadcast to, if there is one. */
export function broadcastShapes(a: Shape, b: Shape): Shape | undefined {
  if (a.length < b.length) return broadcastShapes(b, a);
  const shape = a.slice();
  for (let dim = a.length - b.length, own = 0; own < b.length; dim++, own++) {
    if (shape[dim] === 1) shape[dim] = b[own];
    else if (b[own] !== 1 && b[own] !== shape[dim]) return undefined;
  }
  return shape;
}

export function roundUp(value: number, multiple: number): number {
  return Math.ceil(value / multiple) * multiple;
}
