import type { OptionalSlot, Slot, StreamId } from '../binding.js';

export interface GeneralCalls {
  // Strided views must not be empty.
  copy(stream: StreamId, destination: Slot, source: Slot): void;
  fill(stream: StreamId, destination: Slot, value: number): void;
  elementwise(stream: StreamId, kind: number, out: Slot, a: Slot, b: OptionalSlot, scalar: Slot): void;
  sum(stream: StreamId, outer: number, length: number, inner: number, x: Slot, out: Slot, accumulate: boolean): void;
  softmax(stream: StreamId, rows: number, length: number, x: Slot, out: Slot): void;
  argmax(stream: StreamId, rows: number, length: number, x: Slot, out: Slot): void;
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
