// Random inputs, made on the device. Callers run in a scope, which frees the views and temporaries.
import * as ws from 'warpstep';

// A prime, so that the repeats line up with no block of a kernel.
const LABEL_PERIOD = 65521;

/** @type {(shape: ws.Shape) => number} */
export const sizeOf = (shape) => shape.reduce((size, extent) => size * extent, 1);

/**
 * The same `count` integers in [0, limit) on every run.
 * @type {(count: number, limit: number) => number[]}
 */
export function randomIntegers(count, limit) {
  let state = 1;
  return Array.from({ length: count }, () => {
    state = (state * 48271) % 0x7fffffff;
    return Math.floor((state / 0x7fffffff) * limit);
  });
}

/**
 * An unwritten tensor that starts `offset` elements into its allocation.
 * @type {(shape: ws.Shape, dtype: ws.DType, offset?: number) => ws.Tensor}
 */
export const allocate = (shape, dtype, offset = 0) =>
  ws
    .empty([offset + sizeOf(shape)], { dtype })
    .slice(0, offset)
    .reshape(shape);

/**
 * Normal values, wrapped or rounded into `dtype` if it is not one that randn makes.
 * @type {(shape: ws.Shape, options: { dtype: ws.DType, seed: number, std?: number, offset?: number }) => ws.Tensor}
 */
export function random(shape, { dtype, seed, std = 1, offset = 0 }) {
  const drawnAs = /^b?float(16|32|64)$/.test(dtype) ? dtype : 'float32';
  const drawn = ws.randn([offset + sizeOf(shape)], { dtype: drawnAs, seed, std });
  return (drawnAs === dtype ? drawn : drawn.to({ dtype })).slice(0, offset).reshape(shape);
}

/** @type {(rows: number, limit: number, dtype: ws.DType) => ws.Tensor} */
export function randomLabels(rows, limit, dtype) {
  const period = Math.min(rows, LABEL_PERIOD);
  return ws
    .empty([Math.ceil(rows / period), period], { dtype })
    .copyFrom(ws.tensor(Int32Array.from(randomIntegers(period, limit))))
    .reshape([-1])
    .slice(0, 0, rows);
}
