// Checking a list of thousands of tensors and sending its table to the device takes milliseconds, and a training loop
// passes the same list in every step. So a list that comes again keeps both, until a tensor in it is freed.
import type { Handle } from '../../binding.js';
import type { Owned } from '../runtime/owned.js';
import { recording } from '../tensor/recording.js';
import type { Storage } from '../tensor/storage.js';
import { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';
import type { Launch } from './launch.js';
import type { Operands } from './operands.js';

const MOST_KEPT = 16;
// A step and its undo pass one list twice, which says nothing of the next step.
const KEPT_FROM_USE = 3;

/** A list that has passed an op's checks, which have also announced its writes. */
export interface CheckedList<Id extends Handle> {
  written: readonly View[];
  /** Whether the table names the tensors themselves, and no copy of any. */
  isDirect: boolean;
  createTable: (call: Launch) => Owned<Id>;
}

export interface List<Id extends Handle> {
  readonly written: readonly View[];
  tableFor(call: Launch): Id;
}

class KeptList<Id extends Handle> implements List<Id> {
  written: readonly View[];
  #storages: Storage[];
  #writtenStorages: Storage[];
  #disposalsSeen = Tensor.watchedDisposals;

  constructor(
    private tensors: readonly (Tensor | undefined)[],
    { written }: CheckedList<Id>,
    private readonly table: Owned<Id>,
    private readonly shelf: Set<KeptList<Id>>,
  ) {
    const present = tensors.filter((tensor) => tensor !== undefined);
    for (const tensor of present) tensor.watchDisposal();
    this.written = written;
    this.#storages = [...new Set(present.map((tensor) => Tensor.viewOf('a list', 'a tensor', tensor).storage))];
    this.#writtenStorages = [...new Set(written.map(({ storage }) => storage))];
    for (const storage of this.#storages) (storage.dependents ??= new Set()).add(this);
    shelf.add(this);
  }

  isOf(tensors: readonly unknown[]): boolean {
    const own = this.tensors;
    if (tensors.length !== own.length) return false;
    for (let i = 0; i < own.length; i++) if (tensors[i] !== own[i]) return false;
    if (this.#disposalsSeen !== Tensor.watchedDisposals && own.some((tensor) => tensor?.isDisposed)) return false;
    this.#disposalsSeen = Tensor.watchedDisposals;
    return true;
  }

  tableFor(): Id {
    for (const storage of this.#writtenStorages) storage.noteWrite();
    return this.table.id;
  }

  dispose(): void {
    for (const storage of this.#storages) storage.dependents?.delete(this);
    this.shelf.delete(this);
    this.table.dispose();
    // A WeakRef keeps this object alive until the running job ends.
    this.tensors = this.written = this.#storages = this.#writtenStorages = [];
  }
}

/** The lists of one op, found by their first tensor. */
export class ListCache<Id extends Handle> {
  readonly #shelves = new WeakMap<object, { kept: Set<KeptList<Id>>; usesByLastTensor: WeakMap<Tensor, number> }>();
  readonly #oldestFirst: WeakRef<KeptList<Id>>[] = [];

  /** `tensors` are all that `check` looks at, as they were given. It is called unless they have passed it before. */
  get(operands: Operands, tensors: readonly unknown[], check: () => CheckedList<Id>): List<Id> {
    const [first] = tensors;
    // Inside `gradients`, what passes depends on the tape.
    const mayKeep = first instanceof Tensor && !recording.active;
    for (const kept of (mayKeep && this.#shelves.get(first)?.kept) || []) {
      if (!kept.isOf(tensors)) continue;
      operands.tensor('the first tensor', first);
      return kept;
    }
    const checked = check();
    return {
      written: checked.written,
      tableFor: (call) => {
        const table = checked.createTable(call);
        if (!(mayKeep && checked.isDirect && this.#keep(first, tensors as Tensor[], checked, table))) call.add(table);
        return table.id;
      },
    };
  }

  /** Only if a list with these ends keeps coming, so that one which is used once costs nothing more. */
  #keep(first: Tensor, tensors: readonly (Tensor | undefined)[], checked: CheckedList<Id>, table: Owned<Id>): boolean {
    const shelf = this.#shelves.get(first) ?? {
      kept: new Set<KeptList<Id>>(),
      usesByLastTensor: new WeakMap<Tensor, number>(),
    };
    this.#shelves.set(first, shelf);
    const last = tensors.findLast((tensor) => tensor !== undefined) ?? first;
    const uses = (shelf.usesByLastTensor.get(last) ?? 0) + 1;
    shelf.usesByLastTensor.set(last, uses % KEPT_FROM_USE);
    if (uses < KEPT_FROM_USE) return false;
    this.#oldestFirst.push(new WeakRef(new KeptList(tensors, checked, table, shelf.kept)));
    if (this.#oldestFirst.length > MOST_KEPT) this.#oldestFirst.shift()?.deref()?.dispose();
    return true;
  }
}
