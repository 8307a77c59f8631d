// Tensors that end where their allocations do, so that an access past the end shows.
import * as ws from 'warpstep';

export const device = ws.defaultDevice();
/** @type {ws.DType[]} */
export const FLOATS = ['float32', 'float16', 'bfloat16', 'float64'];
/** @type {ws.DType[]} */
export const DTYPES = [...FLOATS, 'float8_e5m2', 'int64', 'int32', 'int16', 'int8', 'uint8', 'bool', 'complex64'];

/** @type {(shape: number[], dtype: ws.DType, offset?: number) => ws.Tensor} */
export function make(shape, dtype, offset = 0) {
  const size = shape.reduce((product, extent) => product * extent, 1);
  return ws
    .full([offset + size], 1, { dtype, device })
    .slice(0, offset)
    .reshape(shape);
}
