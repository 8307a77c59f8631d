// Keeps ranks from drifting apart through what each does alone: choosing settings and loading state.
import { createHash } from 'node:crypto';
import { loadCount, loadsInto } from '../checkpoint/state-dict.js';
import { Capture } from '../runtime/capture.js';
import { show } from '../runtime/errors.js';
import { BYTES } from '../tensor/dtype.js';
import { readSync } from '../tensor/host-transfer.js';
import { makeView, type View } from '../tensor/view.js';
import type { Communicator } from './communicator.js';

const PIECE_BYTES = 2 ** 24;
const MOST_SETTINGS_SHOWN = 24;

export function shortHash(pieces: Iterable<string | Uint8Array>): string {
  const hash = createHash('sha256');
  for (const piece of pieces) hash.update(piece);
  return hash.digest('hex').slice(0, 12);
}

function* bytesOf(op: string, views: readonly View[]): Generator<Uint8Array> {
  for (const { storage, offset, size, dtype } of views) {
    const end = (offset + size) * BYTES[dtype];
    for (let start = offset * BYTES[dtype]; start < end; start += PIECE_BYTES) {
      const piece = makeView(storage, start, [Math.min(PIECE_BYTES, end - start)], [1], 'uint8', 0);
      yield readSync(op, piece, undefined) as Uint8Array;
    }
  }
}

/**
 * What one layer or optimizer must have in common on every rank. A change is compared at its next collective, called or
 * replayed, and not when it is made, so ranks may make their changes in any order.
 */
export class Agreement {
  readonly #communicator: Communicator;
  readonly #shared: readonly View[];
  readonly #watched: readonly View[];
  readonly #agreed = new Map<string, string>();
  readonly #changed = new Map<string, string>();
  #loadCount = loadCount();
  #loads: number;

  /** After `copyState` has written any of these dense views on any rank, `shared` must be equal on all. */
  constructor(communicator: Communicator, shared: readonly View[], own: readonly View[] = []) {
    this.#communicator = communicator;
    this.#shared = shared;
    this.#watched = [...shared, ...own];
    this.#loads = loadsInto(this.#watched);
  }

  /** Call it for each option at construction, and again when one is assigned. */
  set(name: string, value: unknown): void {
    const text = show(value);
    if (this.#agreed.get(name) === text) this.#changed.delete(name);
    else this.#changed.set(name, text);
  }

  /** The communicator's `together`, which also fails unless the ranks have made the same changes. */
  together(op: string, what: string, body: Parameters<Communicator['together']>[2]): void {
    this.#communicator.expectOpen(op);
    const capture = Capture.active;
    capture?.beforeReplay.add(this.#beforeReplay);
    // A capture cannot read the state, and runs nothing that depends on it.
    const loaded = !capture && this.#hasLoaded();
    const state = loaded ? `, after loading a state with the digest ${shortHash(bytesOf(op, this.#shared))}` : '';
    this.#communicator.together(op, what + this.#describeChanged() + state, body);
    if (loaded) this.#loads = loadsInto(this.#watched);
    for (const [name, text] of this.#changed) this.#agreed.set(name, text);
    this.#changed.clear();
  }

  readonly #beforeReplay = () => {
    if (this.#changed.size > 0 || this.#hasLoaded()) this.together('replay', 'of a graph', () => undefined);
  };

  #hasLoaded(): boolean {
    if (this.#loadCount === loadCount()) return false;
    if (loadsInto(this.#watched) !== this.#loads) return !this.#shared.some(({ storage }) => storage.released);
    this.#loadCount = loadCount();
    return false;
  }

  #describeChanged(): string {
    if (this.#changed.size === 0) return '';
    const each = Array.from(this.#changed, ([name, text]) => `${name} ${text}`).sort();
    const rest = each.splice(MOST_SETTINGS_SHOWN);
    return `, with ${each.join(', ')}${rest.length > 0 ? ` and ${rest.length} more (digest ${shortHash(rest)})` : ''}`;
  }
}
