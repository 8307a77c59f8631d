// Checks the parameters of `gradients`. A training loop passes the same list at each step, which is checked only once.
import { expectArray, expectObject } from '../runtime/arguments.js';
import { invalid, show, unexpected } from '../runtime/errors.js';
import { FLOATS } from '../tensor/dtype.js';
import { findOverlap } from '../tensor/overlap.js';
import { sameShape } from '../tensor/shape.js';
import type { Storage } from '../tensor/storage.js';
import { Tensor } from '../tensor/tensor.js';
import { repeatsElements, type View } from '../tensor/view.js';
import { OP } from './gradient.js';
import { expectLearnable, type Parameter } from './parameter.js';

export function expectFloats(name: string, tensor: unknown): View {
  const view = Tensor.viewOf(OP, name, tensor);
  if (!FLOATS.includes(view.dtype)) throw unexpected(OP, `the dtype of ${name}`, FLOATS.join(' or '), view.dtype);
  return view;
}

const checked = new WeakMap<object, ParameterList>();

/** A parameter that is listed twice, as tied weights are, counts once. */
export class ParameterList {
  readonly values: View[] = [];
  readonly grads: View[] = [];
  /** Each value's place in `values`. */
  readonly indices = new Map<View, number>();
  /** The values that lie in each storage. */
  readonly storages = new Map<Storage, View[]>();
  readonly #given: Parameter[] = [];

  private constructor(parameters: readonly Parameter[]) {
    const positions: number[] = [];
    expectArray(OP, 'parameters', parameters).forEach((parameter, position) => {
      if (this.#add(`parameters[${position}]`, parameter)) positions.push(position);
    });
    const views = [...this.grads, ...this.values];
    const shareStorage = new Set(views.map(({ storage }) => storage)).size < views.length;
    const clash = shareStorage && findOverlap(views, views.length);
    if (clash) {
      const count = positions.length;
      const [first, second] = clash.map((i) => `parameters[${positions[i % count]}].${i < count ? 'grad' : 'value'}`);
      throw invalid(OP, `${first} and ${second} overlap in memory`);
    }
  }

  static of(parameters: readonly Parameter[]): ParameterList {
    const earlier = checked.get(parameters);
    if (earlier && earlier.#stillDescribes(parameters)) return earlier;
    const list = new ParameterList(parameters);
    checked.set(parameters, list);
    return list;
  }

  /** Returns whether the parameter is new. */
  #add(name: string, parameter: Parameter): boolean {
    const given = { value: expectObject(OP, name, parameter).value, grad: parameter.grad };
    const value = expectLearnable(OP, `${name}.value`, given.value);
    const grad = expectFloats(`${name}.grad`, given.grad);
    const isWritable = grad.flags === 0 && !repeatsElements(grad);
    if (!isWritable || !sameShape(grad.shape, value.shape) || grad.storage.place !== value.storage.place) {
      const wanted = `of shape ${show(value.shape)} on ${value.storage.place.name}, holding each element once and as it is`;
      throw unexpected(OP, `${name}.grad`, wanted, given.grad);
    }
    this.#given.push(given);
    const index = this.indices.get(value);
    if (index !== undefined) {
      if (this.grads[index] === grad) return false;
      throw invalid(OP, `${name} has the value of an earlier parameter, with another grad`);
    }
    this.indices.set(value, this.values.length);
    this.values.push(value);
    this.grads.push(grad);
    const neighbours = this.storages.get(value.storage);
    if (neighbours) neighbours.push(value);
    else this.storages.set(value.storage, [value]);
    return true;
  }

  #stillDescribes(parameters: readonly (Parameter | undefined)[]): boolean {
    return (
      parameters.length === this.#given.length &&
      this.#given.every(
        ({ value, grad }, i) =>
          parameters[i]?.value === value && parameters[i].grad === grad && !value.isDisposed && !grad.isDisposed,
      )
    );
  }
}
