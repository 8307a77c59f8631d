import type { OptionalSlot, Slot, StreamId } from '../binding.js';

export interface MatmulCalls {
  /** Leading dimensions and batch strides are in elements. `bias` has the dtype of `out`. */
  matmul(
    stream: StreamId,
    batches: number,
    m: number,
    n: number,
    k: number,
    aTransposed: boolean,
    aLeading: number,
    aBatchStride: number,
    a: Slot,
    bTransposed: boolean,
    bLeading: number,
    bBatchStride: number,
    b: Slot,
    outLeading: number,
    outBatchStride: number,
    out: Slot,
    accumulate: boolean,
    bias: OptionalSlot,
  ): void;
}
