// Compares samples of a result with float64 values.
import * as ws from 'warpstep';
import { randomIntegers } from './data.mjs';
import { spacingAt } from './reference.mjs';

// 256 float32 roundings: enough for a long sum, or for exp to magnify the rounding of an argument near 50.
const ARITHMETIC_ERROR = 256 * 2 ** -24;

/** About `count` indices below `length`: both ends, where kernels have special cases, and others at random. */
export function sampleIndices(length: number, count: number): number[] {
  const end = Array.from({ length: Math.min(length, Math.ceil(count / 8)) }, (_, i) => i);
  const between = randomIntegers(Math.max(0, count - 2 * end.length), length);
  return [...new Set([...end, ...between, ...end.map((i) => length - 1 - i)])];
}

/** The rows of `tensor` at `indices`, one after another. */
export const readRows = (tensor: ws.Tensor, indices: number[]): Promise<Float64Array> =>
  ws.scope(() => ({ values: ws.indexSelect(tensor, ws.tensor(indices, { dtype: 'int64' })).read('float64') })).values;

export const readElements = (tensor: ws.Tensor, indices: number[]): Promise<Float64Array> =>
  ws.scope(() => ({ values: readRows(tensor.reshape([-1]), indices) })).values;

export function expectValues(
  name: string,
  actual: ArrayLike<number>,
  expected: ArrayLike<number>,
  tolerance: (value: number) => number = () => 0,
) {
  if (actual.length !== expected.length)
    throw new Error(`${name} has ${actual.length} values, expected ${expected.length}`);
  for (let i = 0; i < expected.length; i++) {
    if (!(Math.abs(actual[i] - expected[i]) <= tolerance(expected[i])))
      throw new Error(`${name}: sample ${i} of ${expected.length} is ${actual[i]}, expected ${expected[i]}`);
  }
}

/** The tolerance of a result computed in float32 and stored as `dtype`. `scale` is the size of terms that may cancel. */
export const roundingOf =
  (dtype: ws.DType, scale: number = 0): ((value: number) => number) =>
  (value) =>
    spacingAt(value, dtype) + ARITHMETIC_ERROR * (Math.abs(value) + scale);

/** Makes tensors, lends them to `use`, and disposes them. */
export async function withTensors<T extends Record<string, ws.Tensor>, R>(
  make: () => T,
  use: (tensors: T) => Promise<R>,
) {
  const { tensors } = ws.scope(() => ({ tensors: make() }));
  try {
    return await use(tensors);
  } finally {
    for (const tensor of Object.values(tensors)) tensor.dispose();
  }
}
