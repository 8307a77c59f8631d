import type { OptionalSlot, Slot, StreamId } from '../binding.js';

/** A generator's state is two int64s: its seed and its position. */
export interface RandomCalls {
  /** Draws from `state` and moves it on, with `seed` as the subsequence. Without a state, draws from `seed`. */
  fillRandom(
    stream: StreamId,
    state: OptionalSlot,
    seed: bigint,
    distribution: number,
    count: number,
    out: Slot,
    deviation: number,
  ): void;
  /** `usedState` gets the state as it was, which gives the same mask again. */
  dropout(
    stream: StreamId,
    state: Slot,
    subsequence: bigint,
    advances: boolean,
    count: number,
    x: Slot,
    out: Slot,
    p: number,
    usedState: OptionalSlot,
  ): void;
}
