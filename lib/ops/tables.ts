// Tables of many dense tensors, kept on the device so that one launch serves them all.
import type { AdamTableId, ListId } from '../../binding.js';
import { native } from '../runtime/addon.js';
import type { Place } from '../runtime/device.js';
import { Owned } from '../runtime/owned.js';
import { streamFor } from '../runtime/stream.js';
import { DTYPE_CODES } from '../tensor/dtype.js';
import type { View } from '../tensor/view.js';

export interface ListEntry {
  tensor: View;
  partner?: View;
  /** One float64 element. While it is not 0, copies leave this entry out. */
  skipIf?: View;
  flatOffset?: number;
}

export interface AdamEntry {
  value: View;
  grad: View;
  m: View;
  v: View;
  master?: View;
  copy?: View;
  group?: number;
  position?: number;
}

/** Each row is the size of its first view, the views, and some numbers. */
function encode<Entry>(
  entries: readonly Entry[],
  viewsOf: (entry: Entry) => [View, ...(View | undefined)[]],
  numbersOf: (entry: Entry) => number[],
) {
  const numbers: number[] = [];
  for (const entry of entries) {
    const views = viewsOf(entry);
    numbers.push(views[0].size);
    for (const view of views)
      numbers.push(view?.storage.id ?? 0, view?.offset ?? 0, view ? (DTYPE_CODES.get(view.dtype) as number) : 0);
    numbers.push(...numbersOf(entry));
  }
  return new Float64Array(numbers);
}

export function createList(op: string, place: Place, entries: readonly ListEntry[]): Owned<ListId> {
  const rows = encode(
    entries,
    ({ tensor, partner, skipIf }) => [tensor, partner, skipIf],
    ({ flatOffset = 0 }) => [flatOffset],
  );
  return new Owned(native.createList(streamFor(op, place), rows));
}

export function createAdamTable(op: string, place: Place, entries: readonly AdamEntry[]): Owned<AdamTableId> {
  const rows = encode(
    entries,
    ({ value, grad, m, v, master, copy }) => [value, grad, m, v, master, copy],
    ({ group = 0, position = 0 }) => [group, position],
  );
  return new Owned(native.createAdamTable(streamFor(op, place), rows));
}
