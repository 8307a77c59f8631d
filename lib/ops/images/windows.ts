// What convolution and pooling share: the layouts of [N, C, H, W], and the windows that slide over it.
import type { WindowArguments } from '../../../binding/images.js';
import { integersIn } from '../../runtime/arguments.js';
import { invalid, show, unexpected } from '../../runtime/errors.js';
import { FLOATS } from '../../tensor/dtype.js';
import { contiguousStrides, type Shape } from '../../tensor/shape.js';
import type { View } from '../../tensor/view.js';
import type { Operands } from '../operands.js';

/** One number for both dims, or `[rows, columns]`. */
export type Pair = number | readonly [number, number];

export const MAX_EXTENT = 2 ** 28;
const RANGES = [integersIn(0, MAX_EXTENT), integersIn(1, MAX_EXTENT)];

export function expectPair(op: string, name: string, value: unknown, lowest: 0 | 1, fallback?: Pair): Shape {
  const given = value === undefined ? fallback : value;
  const pair: unknown[] = Array.isArray(given) ? Array.from(given) : [given, given];
  const range = RANGES[lowest];
  if (pair.length !== 2 || !pair.every((item) => typeof item === 'number' && range.has(item)))
    throw unexpected(op, name, `${range.words}, or a pair of them`, value);
  return pair as number[];
}

export function expectImage(operands: Operands, name: string, value: unknown, meaning = '[N, C, H, W]'): View {
  const view = operands.tensor(name, value, FLOATS);
  if (view.shape.length !== 4 || view.shape.some((extent, dim) => extent > MAX_EXTENT || (dim > 1 && extent === 0)))
    throw unexpected(
      operands.op,
      `the shape of ${name}`,
      `${meaning}, with at least one pixel and no extent above 2^28`,
      view.shape,
    );
  return view;
}

/** With one channel or one pixel, both layouts are the same in memory, and only the strides show which was meant. */
export function isChannelsLast({ shape, strides }: View): boolean {
  return shape[1] === 1 ? strides[1] === 1 : strides[1] > 0 && strides[1] <= strides[3] && strides[1] <= strides[2];
}

export function imageStrides(shape: Shape, channelsLast: boolean): Shape {
  if (!channelsLast) return contiguousStrides(shape);
  const channels = shape[1] || 1;
  return [shape[2] * shape[3] * channels, 1, shape[3] * channels, channels];
}

/** Each field is `[rows, columns]`. */
export interface Windows {
  size: Shape;
  stride: Shape;
  padding: Shape;
  dilation: Shape;
}

/** The rows and columns of the output. */
export function expectOutputPixels(op: string, image: Shape, { size, stride, padding, dilation }: Windows): Shape {
  return [0, 1].map((dim) => {
    const slack = image[dim + 2] + 2 * padding[dim] - (size[dim] - 1) * dilation[dim] - 1;
    if (slack >= 0) return Math.floor(slack / stride[dim]) + 1;
    const window = `a window of ${show(size)}${dilation.some((step) => step > 1) ? ` dilated by ${show(dilation)}` : ''}`;
    throw invalid(op, `expected x, padded by ${show(padding)}, to hold ${window}, got shape ${show(image)}`);
  });
}

export function windowArguments(
  image: Shape,
  { size, stride, padding, dilation }: Windows,
  dim: 0 | 1,
): WindowArguments {
  return [image[dim + 2], size[dim], stride[dim], padding[dim], dilation[dim]];
}
