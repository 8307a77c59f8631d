// Values from JavaScript, as a typed array of a dtype that holds them exactly.
import { types } from 'node:util';
import { invalid, show, unexpected } from '../runtime/errors.js';
import type { DType } from './dtype.js';
import { MAX_RANK, type Shape, sizeOf } from './shape.js';

/** What `read` gives: 16- and 8-bit floats widened to Float32Array, bool as Uint8Array, complex64 as re/im pairs. */
export type HostArray =
  | Float64Array
  | Float32Array
  | BigInt64Array
  | Int32Array
  | Int16Array
  | Int8Array
  | BigUint64Array
  | Uint32Array
  | Uint16Array
  | Uint8Array;
export type Nested = number | bigint | boolean | readonly Nested[];
export type HostData = HostArray | Uint8ClampedArray | Nested;

export interface HostValues {
  array: ArrayBufferView & ArrayLike<number | bigint>;
  /** Of `array`. */
  dtype: DType;
  /** What a tensor of this data is unless told otherwise. */
  naturalDType: DType;
  shape: Shape;
}

const ARRAY_DTYPES: Partial<Record<string, DType>> = {
  Float64Array: 'float64',
  Float32Array: 'float32',
  Float16Array: 'float16',
  BigInt64Array: 'int64',
  Int32Array: 'int32',
  Int16Array: 'int16',
  Int8Array: 'int8',
  BigUint64Array: 'uint64',
  Uint8Array: 'uint8',
  Uint8ClampedArray: 'uint8',
};

const KINDS = 'a typed array, or numbers, bigints or booleans in nested arrays';
// JavaScript arrays give out at about this length.
const MAX_NESTED = 2 ** 27;

/** A view whose buffer has been transferred or has shrunk away shows a length of 0, and would pass for empty. */
export function expectAttached(op: string, name: string, view: ArrayBufferView): void {
  try {
    // Each of these throws for such a view.
    if (view.byteLength === 0 && types.isTypedArray(view)) view.at(0);
  } catch {
    throw invalid(op, `expected ${name} to have its memory, got a view whose buffer has been detached or has shrunk`);
  }
}

function fromTypedArray(op: string, data: NodeJS.TypedArray): HostValues {
  expectAttached(op, 'data', data);
  let array = data;
  if (types.isUint16Array(data)) array = new Int32Array(data);
  else if (types.isUint32Array(data)) array = BigInt64Array.from(data, BigInt);
  const dtype = ARRAY_DTYPES[array[Symbol.toStringTag]];
  if (!dtype) throw unexpected(op, 'data', 'a typed array whose values fit a dtype', data);
  return { array, dtype, naturalDType: dtype, shape: [array.length] };
}

type Leaf = number | bigint | boolean;

function isRow(value: unknown): value is ArrayLike<unknown> {
  return Array.isArray(value) || types.isTypedArray(value);
}

interface Flattened {
  leaves: Leaf[];
  shape: Shape;
  /** The innermost arrays. */
  rows: ArrayLike<unknown>[];
}

function flatten(op: string, data: unknown): Flattened {
  const shape: number[] = [];
  for (let level = data; isRow(level); level = level[0]) {
    if (shape.push(level.length) > MAX_RANK)
      throw invalid(op, `expected data to have at most ${MAX_RANK} dims, got more`);
  }
  if (sizeOf(shape) > MAX_NESTED)
    throw invalid(op, `nested arrays hold at most 2^27 values, got shape ${show(shape)}; use a typed array`);
  const leaves: Leaf[] = [];
  const rows: ArrayLike<unknown>[] = [];
  const visit = (value: unknown, dim: number): void => {
    if (dim === shape.length) {
      if (typeof value !== 'number' && typeof value !== 'bigint' && typeof value !== 'boolean')
        throw unexpected(op, 'data', KINDS, value);
      leaves.push(value);
      return;
    }
    if (ArrayBuffer.isView(value)) expectAttached(op, 'each row of data', value);
    if (!isRow(value) || value.length !== shape[dim])
      throw unexpected(op, `every row of data at depth ${dim}`, `an array of length ${shape[dim]}`, value);
    if (dim === shape.length - 1) rows.push(value);
    for (let i = 0; i < value.length; i++) visit(value[i], dim + 1);
  };
  visit(data, 0);
  return { leaves, shape, rows };
}

const kindOf = (row: unknown) => (ArrayBuffer.isView(row) ? (row as NodeJS.TypedArray)[Symbol.toStringTag] : 'Array');

/** What becomes of a number in each dtype that a row can set, float64 aside. */
const STORED: Partial<Record<DType, (value: number) => number>> = {
  float32: Math.fround,
  // It is there wherever Float16Array is.
  float16: (value) => (Math as unknown as { f16round(value: number): number }).f16round(value),
  int64: (value) => (Math.abs(value) < 2 ** 63 ? Math.trunc(value) : 0),
  int32: (value) => value | 0,
  int16: (value) => (value << 16) >> 16,
  int8: (value) => (value << 24) >> 24,
  uint8: (value) => value & 0xff,
};

/** The first row sets the dtype, which must not change the values of rows of other kinds. */
function expectRowsFit(op: string, rows: Flattened['rows'], dtype: DType): void {
  const stored = STORED[dtype];
  if (!stored) return;
  const firstKind = kindOf(rows[0]);
  for (const row of rows) {
    // Plain numbers are float32 by default, so that rounding is expected of them.
    if (kindOf(row) === firstKind || (dtype === 'float32' && Array.isArray(row))) continue;
    const changed = Array.from(row, Number).find(
      (value) => stored(value) !== value && !Object.is(stored(value), value),
    );
    if (changed !== undefined)
      throw invalid(
        op,
        `expected each value of data to fit ${dtype}, the dtype of its first row, got ${changed}; pass a dtype that holds them all`,
      );
  }
}

function toBigInt(op: string, leaf: Leaf, dtype: 'int64' | 'uint64'): bigint {
  const whole = typeof leaf !== 'number' || Number.isInteger(leaf) ? BigInt(leaf) : undefined;
  if (whole === undefined || (dtype === 'int64' ? BigInt.asIntN(64, whole) : BigInt.asUintN(64, whole)) !== whole)
    throw unexpected(op, 'each value of data with bigints', `an integer that fits ${dtype}`, leaf);
  return whole;
}

/** `target` is the dtype that the values are meant for, if that is known. */
export function hostValues(op: string, data: unknown, target?: DType): HostValues {
  if (types.isTypedArray(data)) return fromTypedArray(op, data);
  const { leaves, shape, rows } = flatten(op, data);
  if (leaves.some((leaf) => typeof leaf === 'bigint')) {
    const dtype = target === 'uint64' || types.isBigUint64Array(rows[0]) ? 'uint64' : 'int64';
    const integers = leaves.map((leaf) => toBigInt(op, leaf, dtype));
    const array = dtype === 'int64' ? new BigInt64Array(integers) : new BigUint64Array(integers);
    return { array, dtype, naturalDType: dtype, shape };
  }
  const allBooleans = leaves.length > 0 && leaves.every((leaf) => typeof leaf === 'boolean');
  const [firstRow] = rows;
  const naturalDType = types.isTypedArray(firstRow)
    ? fromTypedArray(op, firstRow).dtype
    : allBooleans
      ? 'bool'
      : 'float32';
  if (target === undefined) expectRowsFit(op, rows, naturalDType);
  const numbers = leaves as number[];
  return (target ?? naturalDType) === 'float32'
    ? { array: new Float32Array(numbers), dtype: 'float32', naturalDType, shape }
    : { array: new Float64Array(numbers), dtype: 'float64', naturalDType, shape };
}

/** Takes the values as re/im pairs: either a flat list, or with a last dim of 2. */
export function asComplex(op: string, values: HostValues): HostValues {
  const { array, shape } = values;
  const flat = shape.length === 1 && array.length % 2 === 0;
  if (!flat && shape.at(-1) !== 2) throw unexpected(op, 'the shape of complex64 data', 'that of re/im pairs', shape);
  if (values.dtype !== 'float32') {
    return asComplex(op, {
      ...values,
      array: Float32Array.from(array, Number),
      dtype: 'float32',
    });
  }
  return {
    array,
    dtype: 'complex64',
    naturalDType: 'complex64',
    shape: flat ? [array.length / 2] : shape.slice(0, -1),
  };
}
