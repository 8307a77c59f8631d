import type { Slot, StreamId } from '../binding.js';

export interface RandomCalls {
  randn(stream: StreamId, count: number, out: Slot, seed: bigint, deviation: number): void;
}
