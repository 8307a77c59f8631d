// Tells whether a storage has been written since an op read it.
import { Capture, type WriteCount } from '../runtime/capture.js';
import type { Storage } from './storage.js';

/** Writes the same storages again and again, as an optimizer does, at a cost that does not grow with their number. */
export class BulkWriter {
  readonly #count: WriteCount = { writes: 0, retired: false };
  readonly #storages: readonly Storage[];

  constructor(storages: Iterable<Storage>) {
    this.#storages = [...new Set(storages)];
    for (const storage of this.#storages) storage.countWritesOf(this.#count);
  }

  noteWrite(): void {
    this.#count.writes++;
    const capture = Capture.active;
    if (capture) for (const storage of this.#storages) storage.countWritesOf(capture.replays);
  }

  dispose(): void {
    this.#count.retired = true;
  }
}

/** A storage's version when an op read it. If that op was captured, each replay reads it anew. */
export class VersionStamp {
  readonly #storage: Storage;
  readonly #capture = Capture.active;
  #version: number;

  constructor(storage: Storage) {
    this.#storage = storage;
    this.#version = storage.version;
    this.#capture?.stamps.push(this);
  }

  get isNeeded(): boolean {
    return !this.#storage.released;
  }

  renew(): void {
    this.#version = this.#storage.version;
  }

  get isStale(): boolean {
    // Two graphs run in whatever order they are replayed, which cannot be known while the second is captured.
    if (this.#capture && Capture.active && Capture.active !== this.#capture) return false;
    return this.#version !== this.#storage.version;
  }
}
