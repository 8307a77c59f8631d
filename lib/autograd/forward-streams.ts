import type { StreamId } from '../../binding.js';
import type { Place } from '../runtime/device.js';
import { currentStream, type StreamEvent, streamFor } from '../runtime/stream.js';
import { OP } from './gradient.js';

/** The backward pass runs on the streams that were current when `gradients` began. This makes it wait for any others. */
export class ForwardStreams {
  readonly #homes = new Map<Place, StreamId>();
  /** The end of the last op on each other stream. The stream itself may be disposed before the backward pass. */
  readonly #ends = new Map<StreamId, { place: Place; event: StreamEvent }>();

  noteHome(place: Place): void {
    if (!this.#homes.has(place)) this.#homes.set(place, streamFor(OP, place));
  }

  /** Call it once the op has been queued. */
  noteOp(op: string, place: Place): void {
    const stream = streamFor(op, place);
    if (stream === this.#homes.get(place)) return;
    this.#ends.get(stream)?.event.dispose();
    this.#ends.set(stream, { place, event: currentStream(place.name).record() });
  }

  join(): void {
    for (const { place, event } of this.#ends.values()) currentStream(place.name).wait(event);
  }

  dispose(): void {
    for (const { event } of this.#ends.values()) event.dispose();
  }
}
