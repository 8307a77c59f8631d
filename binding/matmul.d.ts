import type { Slot, StreamId } from '../binding.js';

export interface MatmulCalls {
  matmul(
    stream: StreamId,
    m: number,
    n: number,
    k: number,
    a: Slot,
    aTransposed: boolean,
    b: Slot,
    bTransposed: boolean,
    out: Slot,
    accumulate: boolean,
  ): void;
}
