// Nothing in a backward pass waits for a parameter's gradient, so in a CUDA graph an op may compute it on a second
// stream, where it fills the gaps that the main chain of kernels leaves. In a called step the events would cost the host
// more than that gains.
import { Capture } from '../runtime/capture.js';
import type { Place } from '../runtime/device.js';
import { currentStream, Stream, type StreamEvent, withStream } from '../runtime/stream.js';
import type { Storage } from '../tensor/storage.js';
import type { View } from '../tensor/view.js';
import { gradientObservers } from './observers.js';

interface Job {
  grads: readonly View[];
  /** What it reads, kept until the main stream has waited for it, so that the memory is reused in order. */
  held: Storage[];
  main: Stream;
  done: StreamEvent;
}

// Each keeps an activation and its gradient alive.
const MOST_JOBS_AHEAD = 2;

const sideStreams = new Map<Place, Stream>();
const jobs: Job[] = [];
let onSideStream = false;

function joinOldest(count: number): void {
  for (const { held, main, done } of jobs.splice(0, count)) {
    main.wait(done);
    done.dispose();
    for (const storage of held) storage.dispose();
  }
}

/** Makes the main stream wait for the jobs that write `view` or read its storage, or for all. */
export function joinSideStream(view?: View): void {
  if (jobs.length === 0 || onSideStream) return;
  const uses = ({ grads, held }: Job) => !view || grads.includes(view) || held.includes(view.storage);
  joinOldest(jobs.findLastIndex(uses) + 1);
}

/** Runs `write`, which reads `inputs` and writes nothing but the parameters' `grads`. */
export function writeOnSideStream(grads: readonly View[], inputs: readonly View[], write: () => void): void {
  const { place } = grads[0].storage;
  // An optimizer that averages gradients as they are finished would have to wait for each at once.
  if (place.name === 'cpu' || !Capture.active || grads.some((grad) => gradientObservers.has(grad))) {
    write();
    return;
  }
  const side = sideStreams.get(place) ?? new Stream(place.name);
  sideStreams.set(place, side);
  joinOldest(Math.max(0, jobs.length + 1 - MOST_JOBS_AHEAD));
  onSideStream = true;
  try {
    withStream(side, write);
  } finally {
    onSideStream = false;
    const held = inputs.map(({ storage }) => storage.hold());
    jobs.push({ grads, held, main: currentStream(place.name), done: side.record() });
  }
}
