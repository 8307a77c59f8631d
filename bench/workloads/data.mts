// Random inputs, made on the device. Callers run in a scope, which frees the views and temporaries.
import * as ws from 'warpstep';

// A prime, so that the repeats line up with no block of a kernel.
const LABEL_PERIOD = 65521;

export const sizeOf = (shape: ws.Shape): number => shape.reduce((size, extent) => size * extent, 1);

/** An extent of at most 16. An odd one stays odd. */
export const shrinkExtent = (extent: number) => (extent > 16 ? 8 + (extent % 8) : extent);

/** Draws from [0, 1), by Park and Miller's generator. */
export function uniformFrom(seed: number): () => number {
  const modulus = 0x7fffffff;
  let state = 1 + (seed % (modulus - 1));
  const next = () => (state = (state * 48271) % modulus) / modulus;
  // The first draw of a small seed is small.
  next();
  return next;
}

/** The same `count` integers in [0, limit) on every run. */
export function randomIntegers(count: number, limit: number): number[] {
  const uniform = uniformFrom(0);
  const integers = [];
  for (let i = 0; i < count; i++) integers.push(Math.floor(uniform() * limit));
  return integers;
}

/** An unwritten tensor that starts `offset` elements into its allocation. */
export const allocate = (shape: ws.Shape, dtype: ws.DType, offset: number = 0): ws.Tensor =>
  ws
    .empty([offset + sizeOf(shape)], { dtype })
    .slice(0, offset)
    .reshape(shape);

/** Normal values, wrapped or rounded into `dtype` if it is not one that randn makes. */
export function random(
  shape: ws.Shape,
  { dtype, seed, std = 1, offset = 0 }: { dtype: ws.DType; seed: number; std?: number; offset?: number },
): ws.Tensor {
  const drawnAs = /^b?float(16|32|64)$/.test(dtype) ? dtype : 'float32';
  const drawn = ws.randn([offset + sizeOf(shape)], { dtype: drawnAs, seed, std });
  return (drawnAs === dtype ? drawn : drawn.to({ dtype })).slice(0, offset).reshape(shape);
}

export function randomLabels(rows: number, limit: number, dtype: ws.DType): ws.Tensor {
  const period = Math.min(rows, LABEL_PERIOD);
  return ws
    .empty([Math.ceil(rows / period), period], { dtype })
    .copyFrom(ws.tensor(Int32Array.from(randomIntegers(period, limit))))
    .reshape([-1])
    .slice(0, 0, rows);
}
