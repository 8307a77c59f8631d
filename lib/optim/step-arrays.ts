// Checks the arrays of a step, which is done in place and in the order of memory.
import type { Operands } from '../ops/operands.js';
import { invalid, show } from '../runtime/errors.js';
import { type DType, FLOATS } from '../tensor/dtype.js';
import { coincide, findOverlap } from '../tensor/overlap.js';
import type { Shape } from '../tensor/shape.js';
import type { Storage } from '../tensor/storage.js';
import { denseStrides, isLaidOut, isPlain, type View } from '../tensor/view.js';

/** The arrays of one parameter. Only `grad` is not written. */
type Arrays = Record<'value' | 'grad', View> & Partial<Record<'m' | 'v' | 'copy', View>>;

const KEYS = ['value', 'm', 'v', 'copy', 'grad'] as const;

const same = (a: View | undefined, b: View | undefined) => a === b || (a && b && coincide(a, b));

export class StepArrays<Entry extends Arrays & { name: string }> {
  /** In the order of their first listing. */
  readonly entries: Entry[] = [];
  readonly #byStart = new Map<Storage, Map<number, Entry>>();

  constructor(readonly operands: Operands) {}

  /** Its dims may lie in memory in any order, but with no gaps or repeats. */
  dense(name: string, tensor: unknown, dtypes: readonly DType[], shape?: Shape): View {
    const view = this.operands.tensor(name, tensor, dtypes, shape);
    if (isPlain(view) || isLaidOut(view, denseStrides(view))) return view;
    throw invalid(
      this.operands.op,
      `expected ${name} to be contiguous, or a permutation of a contiguous tensor, got shape ${show(view.shape)} with strides ${show(view.strides)}`,
    );
  }

  parameter(name: string, givenValue: unknown, givenGrad: unknown): Pick<Arrays, 'value' | 'grad'> {
    const value = this.dense(`${name}.value`, givenValue, FLOATS);
    const grad = this.dense(`${name}.grad`, givenGrad, FLOATS, value.shape);
    if (isLaidOut(grad, value.strides)) return { value, grad };
    throw invalid(
      this.operands.op,
      `expected ${name}.grad to have the strides of its value, ${show(value.strides)}, got ${show(grad.strides)}; parameter(value) makes such a gradient`,
    );
  }

  /** An entry that is listed again, as tied weights are, counts once. Returns the one that counts. */
  add(entry: Entry): Entry {
    const { storage, offset } = entry.value;
    const starts = this.#byStart.get(storage) ?? new Map<number, Entry>();
    const earlier = starts.get(offset);
    if (earlier && KEYS.every((key) => same(earlier[key], entry[key]))) return earlier;
    // An empty value starts where its neighbour does.
    if (!earlier || entry.value.size > 0) this.#byStart.set(storage, starts.set(offset, entry));
    this.entries.push(entry);
    return entry;
  }

  expectSeparate(): void {
    const views: View[] = [];
    for (const key of KEYS) for (const entry of this.entries) if (entry[key]) views.push(entry[key]);
    const clash = findOverlap(views, views.length - this.entries.length);
    if (!clash) return;
    const names = KEYS.flatMap((key) => this.entries.filter((entry) => entry[key]).map(({ name }) => `${name}.${key}`));
    throw invalid(this.operands.op, `${names[clash[0]]} and ${names[clash[1]]} overlap in memory`);
  }
}
