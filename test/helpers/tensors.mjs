// Moves reference values into tensors of any layout, and back.
import * as ws from 'warpstep';
import { castValue } from '../reference/cast.mjs';
import { contiguousStrides, positionsOf, sizeOf } from '../reference/layout.mjs';

/** Fills the memory around a view, so that a read or write out of place shows. */
export const GAP_VALUE = 7;

/** Layout options by name, for running one case over all of them. */
export const AWKWARD_LAYOUTS = {
  contiguous: () => ({}),
  unaligned: () => ({ offset: 1 }),
  reversed: (shape) => ({ order: shape.map((_, dim) => shape.length - 1 - dim) }),
  stepped: () => ({ step: 2, offset: 3 }),
  padded: () => ({ padding: 3 }),
};

/**
 * Places `shape` in a flat storage.
 * - offset: elements before the first one (and as many after the last)
 * - order: the dims from slowest to fastest in memory; [0, 2, 3, 1] is channels-last
 * - step: the stride of the fastest dim
 * - padding: unused elements after each run of the fastest dim
 *
 * Returns the reference layout, the storage's size, and `viewOf(storage)`, which cuts that view from a 1-D tensor.
 */
export function planLayout(shape, { offset = 0, order = shape.map((_, dim) => dim), step = 1, padding = 0 } = {}) {
  const fastest = shape.length - 1;
  const stored = order.map((dim, place) => (place === fastest ? shape[dim] * step + padding : shape[dim]));
  const places = shape.map((_, dim) => order.indexOf(dim));
  const storedStrides = contiguousStrides(stored);
  return {
    shape,
    strides: places.map((place) => storedStrides[place] * (place === fastest ? step : 1)),
    offset,
    storageSize: sizeOf(stored) + 2 * offset,
    viewOf(storage) {
      const block = storage.slice(0, offset, offset + sizeOf(stored)).reshape(stored);
      return fastest < 0 ? block : block.slice(fastest, 0, stored[fastest] - padding, step).permute(places);
    },
  };
}

/** A tensor of row-major `values`. Options: dtype ('float32'), device, pinned, shape (1-D), and planLayout's. */
export function makeTensor(values, { shape = [values.length], dtype = 'float32', device, pinned, ...layoutOptions }) {
  const layout = planLayout(shape, layoutOptions);
  const storage = Array(layout.storageSize).fill(castValue(GAP_VALUE, dtype));
  positionsOf(layout).forEach((position, index) => (storage[position] = values[index]));
  return layout.viewOf(ws.tensor(toHostArray(storage, dtype), { dtype, device, pinned, shape: [storage.length] }));
}

function toHostArray(values, dtype) {
  if (dtype === 'int64') return BigInt64Array.from(values, BigInt);
  return Float64Array.from(dtype === 'complex64' ? values.flatMap((value) => castValue(value, dtype)) : values);
}

/** A tensor's row-major values as a plain array of reference values. */
export async function readValues(tensor) {
  const data = await tensor.read();
  if (tensor.dtype !== 'complex64') return Array.from(data);
  return Array.from({ length: data.length / 2 }, (_, index) => [data[2 * index], data[2 * index + 1]]);
}
