import type { GraphId } from '../../binding.js';
import { refuseInGradients } from '../tensor/recording.js';
import { native } from './addon.js';
import { callSynchronous, type Synchronous } from './arguments.js';
import { Capture, refuseInCapture } from './capture.js';
import { type Device, type Place, placeOf } from './device.js';
import { disposed, invalid } from './errors.js';
import { HEAVY, Owned, type Resource } from './owned.js';
import { collecting } from './scope.js';
import { makeReadOnly, strictClass } from './strict.js';
import { streamFor } from './stream.js';

/**
 * Work recorded once and launched with one call (a CUDA graph). Capturing runs nothing. Whatever would freeze a host
 * value or wait (write, read, synchronize, setting lr, randn with no seed) throws inside it, and leaves the stream
 * usable.
 */
export class Graph<T> implements Disposable {
  /** What `fn` returned; each replay refills those tensors. They belong to the graph. */
  readonly result: T;
  readonly #capture: Capture;
  readonly #graph: Owned<GraphId>;
  readonly #tensors: Resource[] = [];

  private constructor(fn: () => T, place: Place) {
    const op = 'Graph.capture';
    if (typeof place !== 'object') throw invalid('Graph', 'graphs are made by Graph.capture(fn)');
    this.#graph = new Owned(native.createGraph(streamFor(op, place)), HEAVY);
    const capture = (this.#capture = Capture.active = new Capture(place, this.#graph.id));
    try {
      // Opens the first capture stream, so that a capture of nothing is a graph too.
      streamFor(op, place);
      this.result = collecting(this.#tensors, () => callSynchronous(op, fn));
      native.finishGraph(this.#graph.id);
      capture.stamps = capture.stamps.filter(({ isNeeded }) => isNeeded);
    } catch (error) {
      this.dispose();
      throw error;
    } finally {
      Capture.active = undefined;
      capture.releaseStreams();
    }
    makeReadOnly('Graph', this as Graph<T>, ['result']);
  }

  /** Records what `fn` queues on `device`. */
  static capture<T>(fn: Synchronous<T>, device?: Device): Graph<T> {
    refuseInCapture('Graph.capture', 'captures do not nest');
    refuseInGradients('Graph.capture', 'the tape cannot follow a replay; call gradients inside the capture');
    return new Graph(fn, placeOf('Graph.capture', device));
  }

  /** Queues the recorded work on the current stream. */
  replay(): void {
    refuseInCapture('replay', 'graphs do not nest');
    refuseInGradients('replay', 'no gradient would flow through it; replay before, to use its result as a constant');
    if (this.#graph.released) throw disposed('replay', 'the graph');
    const { place, replays, stamps, beforeReplay } = this.#capture;
    for (const check of beforeReplay) check();
    native.replayGraph(streamFor('replay', place), this.#graph.id);
    replays.writes++;
    for (const stamp of stamps) stamp.renew();
  }

  /** Also disposes the tensors made in the capture. Replays already queued still run. */
  dispose(): void {
    this.#graph.dispose();
    this.#capture.replays.retired = true;
    this.#capture.beforeReplay.clear();
    for (const tensor of this.#tensors.splice(0)) tensor.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

strictClass(Graph);
