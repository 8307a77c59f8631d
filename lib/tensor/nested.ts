// A tensor's values as nested arrays.
import { invalid, show } from '../runtime/errors.js';
import type { DType } from './dtype.js';
import type { HostArray } from './host-data.js';
import type { Shape } from './shape.js';

/** 64-bit integers are bigints, bools are booleans, and a complex number is `[re, im]`. */
export type NestedValues = number | bigint | boolean | NestedValues[];

/** Beyond this, plain arrays would fill the JavaScript heap and end the process. */
const MOST_ITEMS = 2 ** 24;

export function expectNestable(op: string, shape: Shape): void {
  let items = 1;
  for (const extent of shape) {
    if ((items *= extent) > MOST_ITEMS)
      throw invalid(op, `expected at most ${MOST_ITEMS} values, got shape ${show(shape)}; read() gives a typed array`);
  }
}

/** The element at a row-major index of what a read gave. */
export function elementAt(values: HostArray, dtype: DType, index: number): NestedValues {
  if (dtype === 'complex64') return [values[2 * index], values[2 * index + 1]];
  return dtype === 'bool' ? values[index] !== 0 : values[index];
}

export function nest(values: HostArray, dtype: DType, shape: Shape): NestedValues {
  let next = 0;
  const build = (dim: number): NestedValues =>
    dim === shape.length ? elementAt(values, dtype, next++) : Array.from({ length: shape[dim] }, () => build(dim + 1));
  return build(0);
}
