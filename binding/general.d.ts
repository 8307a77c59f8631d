import type { OptionalSlot, Slot, StreamId } from '../binding.js';

/** The middle dim of x [outer, length, inner] is reduced. */
type Reduced = [
  stream: StreamId,
  reducer: number,
  outer: number,
  length: number,
  inner: number,
  outerStride: number,
  rowStride: number,
  x: Slot,
];

export interface GeneralCalls {
  // Strided views must not be empty.
  copy(stream: StreamId, destination: Slot, source: Slot): void;
  fill(stream: StreamId, destination: Slot, value: number): void;
  /** `signature` is 1 << the number of inputs, plus bit i if input i is a scalar. */
  elementwise(
    stream: StreamId,
    formula: number,
    dtype: number,
    signature: number,
    out: Slot,
    a: Slot,
    b: OptionalSlot,
    c: OptionalSlot,
  ): void;
  reduce(...args: [...Reduced, repeats: number, out: Slot, accumulate: boolean]): void;
  sumProducts(
    ...args: [
      ...Reduced,
      factorOuterStride: number,
      factorRowStride: number,
      factor: Slot,
      out: Slot,
      accumulate: boolean,
    ]
  ): void;
  /** A max or min that can also count the elements which equal each result. */
  extreme(...args: [...Reduced, out: Slot, ties: OptionalSlot]): void;
  extremeBackward(
    stream: StreamId,
    outer: number,
    length: number,
    inner: number,
    gap: number,
    countsTies: boolean,
    x: Slot,
    picked: Slot,
    grad: Slot,
    ties: OptionalSlot,
    out: Slot,
  ): void;
  softmax(
    stream: StreamId,
    outer: number,
    length: number,
    inner: number,
    outerStride: number,
    logarithm: boolean,
    x: Slot,
    out: Slot,
  ): void;
  softmaxBackward(
    stream: StreamId,
    outer: number,
    length: number,
    inner: number,
    outerStride: number,
    logarithm: boolean,
    gradOutput: Slot,
    y: Slot,
    out: Slot,
  ): void;
  layerNorm(
    stream: StreamId,
    rows: number,
    length: number,
    eps: number,
    x: Slot,
    weight: OptionalSlot,
    bias: OptionalSlot,
    out: Slot,
    statistics: OptionalSlot,
  ): void;
  layerNormBackward(
    stream: StreamId,
    rows: number,
    length: number,
    x: Slot,
    gradOutput: Slot,
    weight: OptionalSlot,
    statistics: Slot,
    gradInput: Slot,
    gradParameters: OptionalSlot,
  ): void;
  indexAdd(
    stream: StreamId,
    rows: number,
    rowLength: number,
    count: number,
    x: Slot,
    indices: Slot,
    out: Slot,
    accumulate: boolean,
  ): void;
  /** Up to 16 parts, none of them empty. */
  concat(stream: StreamId, destination: Slot, dim: number, ...parts: Slot[]): void;
  indexSelect(
    stream: StreamId,
    rows: number,
    rowLength: number,
    count: number,
    x: Slot,
    indices: Slot,
    out: Slot,
  ): void;
}
