// Checks of tensor arguments.
import type { Tracked } from '../autograd/node.js';
import { Tape } from '../autograd/tape.js';
import { expectNumber, type Range } from '../runtime/arguments.js';
import type { Place } from '../runtime/device.js';
import { show, unexpected } from '../runtime/errors.js';
import { expectWritable } from '../tensor/copy.js';
import { type DType, DTYPES, NUMBERS } from '../tensor/dtype.js';
import { sameShape, type Shape } from '../tensor/shape.js';
import { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';

/** Checks one op's tensors, which must all be on the device of the first. */
export class Operands {
  /** Inside `gradients`, the arguments that need one, if any do. */
  tracked: Tracked[] | undefined;
  /** The name of the argument that the result goes to, if one was given. */
  destination: string | undefined;
  #place: Place | undefined;

  constructor(
    readonly op: string,
    place?: Place,
  ) {
    this.#place = place;
  }

  /** Valid once a tensor has been checked. */
  get place(): Place {
    return this.#place as Place;
  }

  tensor(name: string, value: unknown, dtypes: readonly DType[] = DTYPES, shape?: Shape): View {
    const { op } = this;
    const view = Tensor.viewOf(op, name, value);
    this.#place ??= view.storage.place;
    if (view.storage.place !== this.#place)
      throw unexpected(op, `the device of ${name}`, this.#place.name, view.storage.place.name);
    if (!dtypes.includes(view.dtype)) throw unexpected(op, `the dtype of ${name}`, dtypes.join(' or '), view.dtype);
    if (shape && !sameShape(view.shape, shape)) throw unexpected(op, `the shape of ${name}`, show(shape), view.shape);
    const gradient = Tape.active?.gradientOf(op, name, view);
    if (gradient) (this.tracked ??= []).push({ name, view, gradient, claimed: false });
    return view;
  }

  needsGradient(argument: View | number | undefined): boolean {
    return this.tracked?.some(({ view }) => view === argument) ?? false;
  }

  optional(name: string, value: unknown, dtypes: readonly DType[], shape?: Shape): View | undefined {
    return value === undefined ? undefined : this.tensor(name, value, dtypes, shape);
  }

  /** Where a result goes. */
  written(name: string, value: unknown, dtypes?: readonly DType[], shape?: Shape): View {
    this.destination = name;
    return this.updated(name, value, dtypes, shape);
  }

  /** State that the op changes on the side, such as running statistics. */
  updated(name: string, value: unknown, dtypes?: readonly DType[], shape?: Shape): View {
    const view = this.tensor(name, value, dtypes, shape);
    expectWritable(this.op, name, view);
    return view;
  }

  optionalWritten(name: string, value: unknown, dtypes: readonly DType[], shape?: Shape): View | undefined {
    return value === undefined ? undefined : this.written(name, value, dtypes, shape);
  }

  element(name: string, value: unknown, dtypes: readonly DType[]): View {
    const view = this.tensor(name, value, dtypes);
    if (view.size !== 1) throw unexpected(this.op, name, 'a tensor of one element', value);
    return view;
  }

  scalar(name: string, value: unknown, range: Range, fallback?: number): number | View {
    return value instanceof Tensor
      ? this.element(name, value, NUMBERS)
      : expectNumber(this.op, name, value, range, fallback);
  }

  optionalFlag(name: string, value: unknown): View | undefined {
    return value === undefined ? undefined : this.element(name, value, ['int32']);
  }

  atLeastDims(name: string, view: View, rank: number, example: string): void {
    if (view.shape.length < rank) throw unexpected(this.op, `the shape of ${name}`, example, view.shape);
  }
}
