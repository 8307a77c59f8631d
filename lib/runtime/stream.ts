import type { EventId, StreamId } from '../../binding.js';
import { native } from './addon.js';
import { callSynchronous, type Synchronous } from './arguments.js';
import { Capture, refuseInCapture, WOULD_WAIT } from './capture.js';
import { CPU, type Device, type Place, placeOf } from './device.js';
import { disposed, invalid, unexpected, type WarpstepError } from './errors.js';
import { noteInUse, placesInUse } from './exit.js';
import { HEAVY, Owned } from './owned.js';
import { expectAtMost, strict, strictClass } from './strict.js';

/** A point in a stream, made by `stream.record()`. */
export class StreamEvent implements Disposable {
  readonly #event: Owned<EventId>;

  /** @internal */
  constructor(id: EventId) {
    if (typeof id !== 'number') throw invalid('StreamEvent', 'events are made by stream.record()');
    this.#event = new Owned(id);
  }

  /** @internal */
  static idOf(op: string, name: string, event: StreamEvent): EventId {
    if (!(event instanceof StreamEvent)) throw unexpected(op, name, 'a StreamEvent', event);
    if (event.#event.released) throw disposed(op, name);
    return event.#event.id;
  }

  /** The time on the device from `start` to this event, once both have passed. */
  millisecondsSince(start: StreamEvent): Promise<number> {
    const op = 'millisecondsSince';
    refuseInCapture(op, WOULD_WAIT);
    return native.millisecondsBetween(StreamEvent.idOf(op, 'start', start), StreamEvent.idOf(op, 'the event', this));
  }

  dispose(): void {
    this.#event.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

const defaults = new Map<Place, Stream>();
/** By each device's index plus 1. */
const current: (Stream | undefined)[] = [];
let foreignAddress: bigint | undefined;

/** A queue of work on one device. Ops go to the current stream; choose it with `withStream`. */
export class Stream implements Disposable {
  /** @internal */
  readonly place: Place;
  readonly #stream: Owned<StreamId>;

  constructor(device?: Device) {
    expectAtMost('Stream', 1, arguments);
    this.place = placeOf('Stream', device);
    const { index } = this.place;
    this.#stream = new Owned(
      foreignAddress === undefined ? native.createStream(index) : native.wrapStream(index, foreignAddress),
      HEAVY,
    );
    noteInUse(this.place);
  }

  /** Wraps a cudaStream_t that another library owns, and must keep until this is disposed. */
  static fromHandle(handle: bigint, device?: Device): Stream {
    if (device === undefined) device = 'cuda';
    const op = 'Stream.fromHandle';
    if (typeof handle !== 'bigint' || BigInt.asUintN(64, handle) !== handle)
      throw unexpected(op, 'handle', 'a cudaStream_t as a bigint', handle);
    if (placeOf(op, device) === CPU) throw unexpected(op, 'device', 'a GPU', device);
    foreignAddress = handle;
    try {
      return new Stream(device);
    } finally {
      foreignAddress = undefined;
    }
  }

  get device(): Device {
    return this.place.name;
  }

  /** The cudaStream_t (inside a capture, the one that records for this stream); 0n on the CPU. */
  get handle(): bigint {
    return native.streamAddress(this.target('Stream.handle'));
  }

  /** @internal Where work for this stream goes right now. */
  target(op: string): StreamId {
    if (this.#stream.released) throw disposed(op, 'the stream');
    return Capture.active ? Capture.active.streamFor(op, this.#stream.id, this.place) : this.#stream.id;
  }

  /** Marks the end of the work queued so far. */
  record(): StreamEvent {
    return new StreamEvent(native.recordEvent(this.target('record')));
  }

  /** Holds later work on this stream until `event` has passed. The host does not wait. */
  wait(event: StreamEvent): void {
    native.waitForEvent(this.target('wait'), StreamEvent.idOf('wait', 'event', event));
  }

  /** Resolves when the work queued so far is done, or rejects with the device's late error. */
  synchronize(): Promise<void> {
    refuseInCapture('synchronize', WOULD_WAIT);
    return native.synchronizeStream(this.target('synchronize'));
  }

  /** Queued work still runs. A device's default stream stays usable. */
  dispose(): void {
    if (defaults.get(this.place) !== this) this.#stream.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

strictClass(StreamEvent, { internal: ['idOf'] });
strictClass(Stream, { internal: ['target'] });

function currentOn(place: Place): Stream {
  let stream = current[place.index + 1];
  if (!stream) {
    stream = new Stream(place.name);
    defaults.set(place, stream);
    current[place.index + 1] = stream;
  }
  return stream;
}

/** Where an op on `place` is queued. */
export function streamFor(op: string, place: Place): StreamId {
  return currentOn(place).target(op);
}

/** The stream that ops on `device` are queued on. */
export const currentStream = strict(function currentStream(device?: Device): Stream {
  return currentOn(placeOf('currentStream', device));
});

/** `withStream` without its wait. */
export function onStream<T>(stream: Stream, fn: () => T): T {
  const outer = currentOn(stream.place);
  current[stream.place.index + 1] = stream;
  try {
    return fn();
  } finally {
    current[stream.place.index + 1] = outer;
  }
}

/**
 * Runs `fn` with `stream` as the current stream of its device. `stream` first waits for the current stream. To use the
 * results outside, wait for an event that it records.
 */
export const withStream = strict(function withStream<T>(stream: Stream, fn: Synchronous<T>): T {
  const op = 'withStream';
  if (!(stream instanceof Stream)) throw unexpected(op, 'stream', 'a Stream', stream);
  native.waitForStream(stream.target(op), streamFor(op, stream.place));
  return onStream(stream, () => callSynchronous(op, fn));
});

/**
 * Resolves when every stream has done the work queued so far: those of `device`, or else of every device that this
 * thread has used. It takes all the late errors of that work, and rejects with the first.
 */
export const synchronize = strict(function synchronize(device?: Device): Promise<void> {
  refuseInCapture('synchronize', WOULD_WAIT);
  const first = placeOf('synchronize', device);
  const others = device === undefined ? [...placesInUse].filter((place) => place !== first) : [];
  if (others.length === 0) return native.synchronizeDevice(first.index);
  return Promise.allSettled([first, ...others].map(({ index }) => native.synchronizeDevice(index))).then((outcomes) => {
    const errors = outcomes.flatMap((outcome) =>
      outcome.status === 'rejected' ? [outcome.reason as WarpstepError] : [],
    );
    for (const { code, message } of errors.slice(1)) errors[0].message += `\nAlso ${code}: ${message}`;
    if (errors.length > 0) throw errors[0];
  });
});
