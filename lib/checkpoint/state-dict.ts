import { expectRecord, type Range } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_WAIT } from '../runtime/capture.js';
import { invalid, show, unexpected, WarpstepError } from '../runtime/errors.js';
import { Resources } from '../runtime/owned.js';
import { copy } from '../tensor/copy.js';
import { FLOATS, INTEGERS } from '../tensor/dtype.js';
import { readSync } from '../tensor/host-transfer.js';
import { coincide } from '../tensor/overlap.js';
import { sameShape, type Shape } from '../tensor/shape.js';
import type { Storage } from '../tensor/storage.js';
import { Tensor } from '../tensor/tensor.js';
import { allocateView, type View } from '../tensor/view.js';

/**
 * Named tensors. `stateDict` gives views of the live state, for reading; they are not copies. `loadStateDict` is strict
 * about keys and shapes, copies in place (graphs stay valid), and changes nothing when it throws.
 */
export type StateDict = Record<string, Tensor>;

export const VERSION_KEY = 'format_version';
const OP = 'loadStateDict';

export function shareAll(views: Iterable<readonly [string, View]>): StateDict {
  return Object.fromEntries(Array.from(views, ([key, view]) => [key, Tensor.sharing(view)]));
}

export function badState(problem: string): WarpstepError {
  return new WarpstepError('ERR_BAD_CHECKPOINT', `${OP}: ${problem}`);
}

const loadsByStorage = new WeakMap<Storage, number>();
let allLoads = 0;

/** Grows with every load of any state. */
export function loadCount(): number {
  return allLoads;
}

/** Grows with every load into the memory of these views. */
export function loadsInto(views: readonly View[]): number {
  return views.reduce((total, { storage }) => total + (loadsByStorage.get(storage) ?? 0), 0);
}

/** Announces a load into these views. In a group, whatever keeps them in an `Agreement` will compare the ranks. */
export function noteLoad(destinations: readonly View[]): void {
  allLoads++;
  for (const storage of new Set(destinations.map((view) => view.storage))) {
    loadsByStorage.set(storage, allLoads);
    storage.noteWrite();
  }
}

/** Loads each destination from its source, of any layout, dtype and device. Sources may be views of destinations. */
export function copyState(op: string, copies: readonly (readonly [destination: View, source: View])[]): void {
  const destinations = copies.map(([destination]) => destination);
  const written = new Set(destinations.map(({ storage }) => storage));
  const anyForeign = destinations.some(({ storage }) => storage.foreign);
  const temporaries = new Resources();
  const setAside = (source: View) => {
    const aside = allocateView(op, source.storage.place, source.shape, source.dtype);
    temporaries.add(aside.storage);
    copy(op, aside, source);
    return aside;
  };
  try {
    const needed = copies.filter(([destination, source]) => !coincide(destination, source));
    const sources = needed.map(([, source]) =>
      anyForeign || source.storage.foreign || written.has(source.storage) ? setAside(source) : source,
    );
    noteLoad(destinations);
    for (const [i, [destination]] of needed.entries()) copy(op, destination, sources[i]);
  } finally {
    temporaries.dispose();
  }
}

/** Checks a state dict, entry by entry, before anything is copied from it. */
export class StateReader {
  readonly #left: Map<string, unknown>;

  constructor(state: StateDict) {
    refuseInCapture(OP, WOULD_WAIT);
    this.#left = new Map(Object.entries(expectRecord(OP, 'state', state)));
  }

  has(key: string): boolean {
    return this.#left.has(key);
  }

  take(key: string, shape: Shape, kind: 'float' | 'integer' = 'float'): View {
    if (!this.has(key)) throw invalid(OP, `expected state to have the key ${show(key)}, got none`);
    const name = `state[${show(key)}]`;
    const view = Tensor.viewOf(OP, name, this.#left.get(key));
    if (!sameShape(view.shape, shape)) throw unexpected(OP, `the shape of ${name}`, show(shape), view.shape);
    if (!(kind === 'float' ? FLOATS : INTEGERS).includes(view.dtype))
      throw unexpected(OP, `the dtype of ${name}`, `of the ${kind} kind`, view.dtype);
    this.#left.delete(key);
    return view;
  }

  takeNumbers(key: string, shape: Shape, kind?: 'float' | 'integer', range?: Range): number[] {
    const numbers = Array.from(readSync(OP, this.take(key, shape, kind), 'float64') as Float64Array);
    const wrong = numbers.find((number) => range && !range.has(number));
    if (range && wrong !== undefined) throw badState(`expected '${key}' to be ${range.words}, got ${wrong}`);
    return numbers;
  }

  /** Each kind of state counts its own versions. */
  takeVersion(newest = 1): number {
    const [version] = this.takeNumbers(VERSION_KEY, [], 'integer');
    if (version >= 1 && version <= newest) return version;
    const known = newest === 1 ? '1' : `1 to ${newest}`;
    throw badState(`the state has format version ${version}, and this warpstep reads ${known}; upgrade warpstep`);
  }

  expectNothingLeft(): void {
    if (this.#left.size > 0) throw invalid(OP, `state has unexpected keys: ${show([...this.#left.keys()])}`);
  }
}
