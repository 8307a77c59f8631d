import type { StreamId } from '../../binding.js';
import type { Place } from '../runtime/device.js';
import { currentStream, type StreamEvent, streamFor } from '../runtime/stream.js';
import { OP } from './gradient.js';

/** The backward pass runs on the streams that were current when `gradients` began. This makes it wait for any others. */
export class ForwardStreams {
  /** By each device's index plus 1. */
  readonly #homes: (StreamId | undefined)[] = [];
  /** The end of the last op on each other stream. The stream itself may be disposed before the backward pass. */
  #ends: Map<StreamId, { place: Place; event: StreamEvent }> | undefined;

  noteHome(place: Place): void {
    this.#homes[place.index + 1] ??= streamFor(OP, place);
  }

  /** Call it once the op has been queued. */
  noteOp(op: string, place: Place): void {
    const stream = streamFor(op, place);
    if (stream === this.#homes[place.index + 1]) return;
    this.#ends ??= new Map();
    this.#ends.get(stream)?.event.dispose();
    this.#ends.set(stream, { place, event: currentStream(place.name).record() });
  }

  join(): void {
    if (this.#ends) for (const { place, event } of this.#ends.values()) currentStream(place.name).wait(event);
  }

  dispose(): void {
    if (this.#ends) for (const { event } of this.#ends.values()) event.dispose();
  }
}
