import { totalmem } from 'node:os';
import type { BufferId } from '../../binding.js';
import { native } from '../runtime/addon.js';
import { Capture, type WriteCount } from '../runtime/capture.js';
import { Budget } from '../runtime/collector.js';
import { CPU, cudaInfo, devices, type Place, placeOf } from '../runtime/device.js';
import { WarpstepError } from '../runtime/errors.js';
import { Owned, type Resource } from '../runtime/owned.js';
import { streamFor } from '../runtime/stream.js';

const MAX_BYTES = 2 ** 56;

/** Each device's, by its index plus 1. */
const budgets: (Budget | undefined)[] = [];

function newBudget(place: Place): Budget {
  const inUse = () => native.memoryStats(place.index).allocatedBytes;
  // A collection takes milliseconds, in which a GPU writes far more than a CPU.
  if (place !== CPU) return new Budget(2 ** 30, inUse, cudaInfo().gpus[place.index].memoryBytes);
  return new Budget(2 ** 27, inUse, totalmem());
}

const budgetOf = (place: Place) => (budgets[place.index + 1] ??= newBudget(place));

const isOutOfMemory = (error: unknown): error is WarpstepError =>
  error instanceof WarpstepError && error.code === 'ERR_OUT_OF_MEMORY';

function request(op: string, place: Place, bytes: number, pinned: boolean, untouched: boolean): BufferId {
  if (bytes > MAX_BYTES)
    throw new WarpstepError('ERR_OUT_OF_MEMORY', `asked for ${bytes} bytes, more than any device has`);
  // Without a GPU there is nothing to pin memory for.
  const gpu = pinned ? pinningGpu(op) : CPU;
  return gpu === CPU
    ? native.allocate(streamFor(op, place), bytes, untouched)
    : native.allocatePinned(gpu.index, bytes);
}

/** Forgotten tensors may hold the memory that a request lacked. Returns whether any did. */
function collectFor(place: Place, bytes: number): boolean {
  if (bytes > budgetOf(place).capacity) return false;
  const before = native.memoryStats(place.index).allocatedBytes;
  Budget.collect();
  return native.memoryStats(place.index).allocatedBytes < before;
}

/** Told, in stream order, of writes to a storage. `forGood` says that from now on it may be written unannounced. */
export type WriteWatcher = (forGood: boolean) => void;

/** A native buffer, shared by views. Each holder disposes it once; the last one frees it. */
export class Storage extends Owned<BufferId> {
  /** Disposed when this is freed, as a cached table that names it must be. */
  dependents: Set<Resource> | undefined;
  /** What the op that made it wants to know when it is handed back. A WeakMap would cost the collector more. */
  note: object | undefined;
  /** The serial number of the last tape on which it held an op's result. */
  recordedBy = 0;
  #holders = 1;
  #bytes = 0;
  #watcher: WriteWatcher | undefined;
  #unwatchable: boolean;
  #writes = 0;
  /** The graphs and optimizers that write it, which count their writes once for all their storages. */
  #bulkWriters: WriteCount[] | undefined;

  constructor(
    id: BufferId,
    readonly place: Place,
    /** Another library's memory, which other storages may cover too. */
    readonly foreign = false,
  ) {
    super(id);
    // Each replay refills what a capture made.
    this.#unwatchable = foreign || Capture.active !== undefined;
    if (Capture.active) this.countWritesOf(Capture.active.replays);
  }

  /**
   * In a capture the memory may serve other tensors earlier in each replay. `untouched` rules that out, for a tensor
   * that the capture may leave unwritten.
   */
  static allocate(op: string, place: Place, bytes: number, pinned = false, untouched = false): Storage {
    let id: BufferId;
    try {
      id = request(op, place, bytes, pinned, untouched);
    } catch (error) {
      if (!isOutOfMemory(error)) throw error;
      if (collectFor(place, bytes)) return Storage.allocate(op, place, bytes, pinned, untouched);
      error.message = `${op}: ${error.message}`;
      throw error;
    }
    const storage = new Storage(id, place);
    budgetOf(place).spend((storage.#bytes = bytes));
    return storage;
  }

  /** Grows with every write that warpstep queues. Writes through `pointer` cannot be seen. */
  get version(): number {
    return this.#bulkWriters?.reduce((total, { writes }) => total + writes, this.#writes) ?? this.#writes;
  }

  countWritesOf(writer: WriteCount): void {
    const writers = this.#bulkWriters ?? [];
    if (writers.includes(writer)) return;
    for (const { retired, writes } of writers) if (retired) this.#writes += writes;
    this.#bulkWriters = [...writers.filter(({ retired }) => !retired), writer];
  }

  /** Call it before queuing a write to memory that the user can see. */
  noteWrite(): void {
    this.#writes++;
    if (Capture.active) {
      this.countWritesOf(Capture.active.replays);
      // A graph repeats its writes, along with what the present watcher queues, but knows of no later one.
      this.#unwatchable = true;
    }
    this.#watcher?.(false);
  }

  noteUnannouncedWrites(): void {
    this.#watcher?.(true);
    this.#watcher = undefined;
    this.#unwatchable = true;
  }

  /** The watcher's own writes are unannounced, so a storage is only ever watched by one. */
  watchWrites(watcher: WriteWatcher): void {
    const watchable = !this.#unwatchable;
    this.noteUnannouncedWrites();
    if (watchable) this.#watcher = watcher;
    else watcher(true);
  }

  /** Whether the caller's hold is the only way to this memory. */
  get hasOneHolder(): boolean {
    return this.#holders === 1 && !this.foreign;
  }

  hold(): this {
    this.#holders++;
    return this;
  }

  override dispose(): void {
    if (--this.#holders !== 0) return;
    if (this.dependents) for (const dependent of this.dependents) dependent.dispose();
    budgetOf(this.place).refund(this.#bytes);
    super.dispose();
  }
}

function pinningGpu(op: string): Place {
  return devices().length > 1 ? placeOf(op, 'cuda') : CPU;
}
