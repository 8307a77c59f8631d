// The graph capture in progress, if any.
import type { GraphId, StreamId } from '../../binding.js';
import { native } from './addon.js';
import type { Place } from './device.js';
import { invalid } from './errors.js';

/** How often something has written all the storages that it writes. Once retired, it writes no more. */
export interface WriteCount {
  writes: number;
  retired: boolean;
}

/** A note of a storage's version, which a replay makes current again. */
export interface Renewable {
  readonly isNeeded: boolean;
  renew(): void;
}

export class Capture {
  static active: Capture | undefined;
  readonly replays: WriteCount = { writes: 0, retired: false };
  stamps: Renewable[] = [];
  /** Checks that each replay makes first; one may throw to refuse it. */
  readonly beforeReplay = new Set<() => void>();
  readonly #streams = new Map<StreamId, StreamId>();

  constructor(
    readonly place: Place,
    readonly graph: GraphId,
  ) {}

  /** The capture stream that records the work meant for `stream`. */
  streamFor(op: string, stream: StreamId, place: Place): StreamId {
    if (place !== this.place) throw invalid(op, `a graph of ${this.place.name} cannot capture work on ${place.name}`);
    let captureStream = this.#streams.get(stream);
    if (captureStream === undefined) this.#streams.set(stream, (captureStream = native.addCaptureStream(this.graph)));
    return captureStream;
  }

  releaseStreams(): void {
    for (const captureStream of this.#streams.values()) native.release(captureStream);
  }
}

/** Queues `fn`'s work for real, even during a capture. State that must last from replay to replay is allocated here. */
export function outsideCapture(fn: () => void): void {
  const capture = Capture.active;
  Capture.active = undefined;
  try {
    fn();
  } finally {
    Capture.active = capture;
  }
}

export function refuseInCapture(op: string, reason: string): void {
  if (Capture.active) throw invalid(op, `not allowed inside Graph.capture: ${reason}`);
}

export const WOULD_WAIT = 'it waits for work that a capture does not run';
export const WOULD_FREEZE = 'every replay would reuse the same host value';
