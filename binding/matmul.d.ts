import type { OptionalSlot, Slot, StreamId } from '../binding.js';

export interface MatmulCalls {
  /**
   * Leading dimensions and batch strides are in elements. `bias` has the dtype of `out`. `small` is for 16-bit factors, and
   * chooses the kernel that always rounds once.
   */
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
    small: boolean,
  ): void;
  /** Up to three pairs of a row-major 16-bit matrix and a larger dense one, which gets it in a corner and zeros elsewhere. */
  padMatrices(stream: StreamId, ...pairs: Slot[]): void;
}
