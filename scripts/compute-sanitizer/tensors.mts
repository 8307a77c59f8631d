// Tensors that end where their allocations do, so that an access past the end shows.
import * as ws from 'warpstep';

export const device = ws.defaultDevice();
export const FLOATS: ws.DType[] = ['float32', 'float16', 'bfloat16', 'float64'];
export const DTYPES: ws.DType[] = [
  ...FLOATS,
  'float8_e5m2',
  'int64',
  'int32',
  'int16',
  'int8',
  'uint8',
  'bool',
  'complex64',
];

export function make(shape: number[], dtype: ws.DType, offset = 0): ws.Tensor {
  const size = shape.reduce((product, extent) => product * extent, 1);
  return ws
    .full([offset + size], 1, { dtype, device })
    .slice(0, offset)
    .reshape(shape);
}
