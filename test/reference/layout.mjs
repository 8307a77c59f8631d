// Strided layouts over plain arrays. A layout is { shape, strides, offset }, in elements.

export const sizeOf = (shape) => shape.reduce((size, extent) => size * extent, 1);

export const contiguousStrides = (shape) => shape.map((_, dim) => sizeOf(shape.slice(dim + 1)));

/** Where each element lies in the storage, in row-major order. */
export function positionsOf({ shape, strides, offset = 0 }) {
  let positions = Int32Array.of(offset);
  shape.forEach((extent, dim) => {
    const outer = positions;
    positions = new Int32Array(outer.length * extent);
    for (let row = 0; row < outer.length; row++) {
      for (let index = 0; index < extent; index++) positions[row * extent + index] = outer[row] + index * strides[dim];
    }
  });
  return positions;
}

export const gather = (storage, layout) => Array.from(positionsOf(layout), (position) => storage[position]);

export function broadcastShape(first, second) {
  const rank = Math.max(first.length, second.length);
  return Array.from({ length: rank }, (_, dim) => {
    const [a, b] = [first, second].map((shape) => shape[dim - rank + shape.length] ?? 1);
    return a === 1 ? b : a;
  });
}

/** Row-major `values` of shape `from`, repeated to fill shape `to`. */
export function broadcast(values, from, to) {
  const padded = [...Array(to.length - from.length).fill(1), ...from];
  const strides = contiguousStrides(padded).map((stride, dim) => (padded[dim] === 1 ? 0 : stride));
  return gather(values, { shape: to, strides });
}

/** Row-major `values` of `shape`, in the row-major order of the permuted shape. */
export function permute(values, shape, dims) {
  const strides = contiguousStrides(shape);
  return gather(values, { shape: dims.map((dim) => shape[dim]), strides: dims.map((dim) => strides[dim]) });
}
