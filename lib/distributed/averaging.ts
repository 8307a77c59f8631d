// Averages gradients over the ranks, a bucket at a time, on the group's stream while the backward pass still runs.
//
// The backward pass itself calls no collective, since ranks may run different ones, or different numbers of them. It
// only records an event when a bucket is complete. The bucket's collective is queued where the ranks meet anyway, and
// waits for that event alone, so on the device it runs beside the rest of the pass:
// - behind a call such as batch norm's, if every rank offers the bucket there. Collectives run in the order of their
//   calls, so a bucket that was queued after the last batch norm could overlap with nothing.
// - otherwise in the step.
// Either way every rank queues the same collectives in the same order. Averages wait in temporaries until the step, and
// a bucket that any rank has written since is averaged again, so results never depend on any of this.
import { gradientObservers } from '../autograd/observers.js';
import { Capture } from '../runtime/capture.js';
import { Resources } from '../runtime/owned.js';
import { currentStream, onStream, type Stream, type StreamEvent } from '../runtime/stream.js';
import type { View } from '../tensor/view.js';
import type { Agreement } from './agreement.js';
import type { Communicator, Rider } from './communicator.js';

/** How one bucket is averaged. `run` and `start` queue the same collective, on the current stream. */
export interface Exchange {
  grads: readonly View[];
  /** Puts the average where the step reads it. */
  run(): void;
  /** Puts the average in a temporary, which the caller disposes. */
  start(): View;
  /** Moves it from there to where the step reads it. */
  finish(average: View): void;
}

class GradientBucket {
  /** Each finished gradient's version, all from one stream and capture. */
  readonly #versions = new Map<View, number>();
  #origin: { stream: Stream; capture: Capture | undefined } | undefined;
  #complete: StreamEvent | undefined;
  #early: { average: View; done: StreamEvent } | undefined;
  #passes = 0;
  /** The backward pass that was the last before the previous step. Averaging after any other would be wasted. */
  #finalPass: number | undefined = 1;

  constructor(
    readonly exchange: Exchange,
    readonly communicator: Communicator,
  ) {}

  /** Whether the gradients are still as a backward pass left them. */
  get isComplete(): boolean {
    if (!this.#complete || this.#origin?.capture !== Capture.active) return false;
    for (const [{ storage }, version] of this.#versions) if (storage.version !== version) return false;
    return true;
  }

  get isWorthStarting(): boolean {
    return !this.#early && this.#passes === this.#finalPass && this.isComplete;
  }

  get hasAverage(): boolean {
    return this.#early !== undefined && this.isComplete;
  }

  noteFinished(grad: View): void {
    const [stream, capture] = [currentStream(this.communicator.place.name), Capture.active];
    if (this.#versions.has(grad) || this.#origin?.stream !== stream || this.#origin.capture !== capture) this.forget();
    this.#origin = { stream, capture };
    this.#versions.set(grad, grad.storage.version);
    if (this.#versions.size < this.exchange.grads.length) return;
    this.#passes++;
    this.#complete = stream.record();
  }

  startEarly(): void {
    const side = this.communicator.stream;
    if (!this.#complete || !side) return;
    side.wait(this.#complete);
    const average = onStream(side, () => this.exchange.start());
    this.#early = { average, done: side.record() };
  }

  /** In the step. `averagedEverywhere` says that every rank has an average that still holds. */
  ensureStarted(averagedEverywhere: boolean): void {
    const { isComplete } = this;
    this.#finalPass = isComplete ? this.#passes : undefined;
    if (averagedEverywhere) return;
    this.#dropEarly();
    if (isComplete) this.startEarly();
    if (!this.#early) this.exchange.run();
  }

  finish(): void {
    if (this.#early) {
      currentStream(this.communicator.place.name).wait(this.#early.done);
      this.exchange.finish(this.#early.average);
    }
    this.#passes = 0;
    this.forget();
  }

  #dropEarly(): void {
    this.#early?.average.storage.dispose();
    this.#early?.done.dispose();
    this.#early = undefined;
  }

  forget(): void {
    this.#dropEarly();
    this.#complete?.dispose();
    this.#complete = this.#origin = undefined;
    this.#versions.clear();
  }
}

/** The numbers that are in every rank's note. */
function commonTo(notes: readonly string[]): number[] {
  if (notes.includes('')) return [];
  const [first = [], ...others] = notes.map((note) => note.split(',').map(Number));
  return first.filter((number) => others.every((other) => other.includes(number)));
}

/** The buckets of all of a group's optimizers, numbered alike on every rank since optimizers are made together. */
class Timetable implements Rider {
  readonly #buckets = new Map<number, GradientBucket>();
  #count = 0;
  /** Set during a step, whose notes list the buckets that have been averaged and not those that could be. */
  stepping: readonly number[] | undefined;

  add(bucket: GradientBucket): number {
    this.#buckets.set(this.#count, bucket);
    return this.#count++;
  }

  remove(number: number): void {
    this.#buckets.get(number)?.forget();
    this.#buckets.delete(number);
  }

  offer(): string {
    if (this.stepping) return this.stepping.filter((number) => this.#buckets.get(number)?.hasAverage).join();
    const offered = [];
    for (const [number, bucket] of this.#buckets) if (bucket.isWorthStarting) offered.push(number);
    return offered.join();
  }

  accept(notes: readonly string[]): void {
    if (!this.stepping) for (const number of commonTo(notes)) this.#buckets.get(number)?.startEarly();
  }
}

/** One optimizer's gradients. */
export class Averaging {
  readonly #communicator: Communicator;
  readonly #timetable: Timetable;
  readonly #buckets: GradientBucket[];
  readonly #observing = new Resources();
  #numbers: number[] = [];

  /** `exchanges` are in the order in which a backward pass is likely to finish them. */
  constructor(
    readonly op: string,
    readonly description: string,
    communicator: Communicator,
    exchanges: readonly Exchange[],
  ) {
    this.#communicator = communicator;
    this.#timetable = communicator.rider =
      communicator.rider instanceof Timetable ? communicator.rider : new Timetable();
    this.#buckets = exchanges.map((exchange) => new GradientBucket(exchange, communicator));
  }

  /** Every rank calls it at the same point. Until then, buckets are averaged in the step. */
  startOverlapping(): void {
    this.#numbers = this.#buckets.map((bucket) => this.#timetable.add(bucket));
    for (const bucket of this.#buckets) {
      const observer = bucket.noteFinished.bind(bucket);
      for (const grad of bucket.exchange.grads) gradientObservers.set(grad, observer);
      this.#observing.add({
        dispose() {
          for (const grad of bucket.exchange.grads)
            if (gradientObservers.get(grad) === observer) gradientObservers.delete(grad);
        },
      });
    }
  }

  /** For one rank too, as when it can no longer see what writes its gradients. */
  stopOverlapping(): void {
    this.#observing.dispose();
    for (const number of this.#numbers) this.#timetable.remove(number);
  }

  /** Meets the other ranks, puts every average where the step reads it, and calls `step`. */
  run(agreement: Agreement | undefined, step: () => void): void {
    this.#timetable.stepping = this.#numbers;
    try {
      (agreement ?? this.#communicator).together(this.op, this.description, (notes) => {
        const averaged = commonTo(notes);
        for (const [i, bucket] of this.#buckets.entries()) bucket.ensureStarted(averaged.includes(this.#numbers[i]));
        for (const bucket of this.#buckets) bucket.finish();
        step();
      });
    } finally {
      this.#timetable.stepping = undefined;
    }
  }

  dispose(): void {
    this.stopOverlapping();
  }
}
