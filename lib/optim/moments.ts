// Adam's per-element state, for the parts of the parameters that this rank steps.
import { ALIGNMENT } from '../distributed/buckets.js';
import { createList } from '../ops/tables.js';
import { native } from '../runtime/addon.js';
import type { Place } from '../runtime/device.js';
import type { Resources } from '../runtime/owned.js';
import { streamFor } from '../runtime/stream.js';
import { fill } from '../tensor/copy.js';
import { BYTES, type DType, WIDE_FLOATS, wideOf } from '../tensor/dtype.js';
import { roundUp } from '../tensor/shape.js';
import { allocateView, restride, type View } from '../tensor/view.js';

/** A whole parameter, or a run of its elements. */
export interface Part {
  /** Of the parameter. */
  index: number;
  /** The first element's place in the parameter's memory. */
  start: number;
  value: View;
  grad: View;
  copy?: View;
  group: number;
  position: number;
}

export interface PartState extends Part {
  m: View;
  v: View;
  master?: View;
}

const KEYS = { m: 'exp_avg', v: 'exp_avg_sq', master: 'master' } as const;
export type Field = keyof typeof KEYS;

export function fieldsFor(valueDType: DType): Field[] {
  return BYTES[valueDType] === 2 ? ['m', 'v', 'master'] : ['m', 'v'];
}

export function stateKey(index: number, field: Field): string {
  return `state.${index}.${KEYS[field]}`;
}

/** Moments start at 0 and masters at the values, each laid out like its value. All share one allocation per dtype. */
export function allocateState(op: string, place: Place, parts: readonly Part[], owner: Resources): PartState[] {
  const arenas = new Map(
    WIDE_FLOATS.map((dtype) => {
      const own = parts.filter(({ value }) => wideOf(value.dtype) === dtype);
      const size = own.reduce(
        (total, { value }) => total + fieldsFor(value.dtype).length * roundUp(value.size, ALIGNMENT),
        0,
      );
      const view = allocateView(op, place, [size], dtype);
      owner.add(view.storage);
      fill(op, view, 0);
      return [dtype, { view, used: 0 }];
    }),
  );
  const carve = ({ dtype, shape, strides, size }: View) => {
    const arena = arenas.get(wideOf(dtype)) as { view: View; used: number };
    const view = restride(arena.view, shape, strides, arena.used);
    arena.used += roundUp(size, ALIGNMENT);
    return view;
  };
  const states = parts.map((part) => ({
    ...part,
    m: carve(part.value),
    v: carve(part.value),
    master: fieldsFor(part.value.dtype).includes('master') ? carve(part.value) : undefined,
  }));
  const masters = createList(
    op,
    place,
    states.flatMap(({ master, value }) => (master ? [{ tensor: master, partner: value }] : [])),
  );
  native.copyList(streamFor(op, place), masters.id, undefined, true, undefined);
  masters.dispose();
  return states;
}
