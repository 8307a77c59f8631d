// An optimizer, and any graph of its step, works on the tensors that it was given. So while it lives, a parameter must
// not be pointed at others.
import type { Parameter } from '../autograd/parameter.js';
import { Capture } from '../runtime/capture.js';
import { invalid } from '../runtime/errors.js';
import type { Resource } from '../runtime/owned.js';
import { Tensor } from '../tensor/tensor.js';

type Key = keyof Parameter;

/** One tensor of a parameter, under the name that messages give it. */
export interface ParameterTensor {
  name: string;
  parameter: Parameter;
  key: Key;
  tensor: Tensor;
}

interface Pin {
  holders: number;
  original: PropertyDescriptor;
}

const pins = { value: new WeakMap<Parameter, Pin>(), grad: new WeakMap<Parameter, Pin>() };

function replaced(op: string, name: string) {
  const advice = 'write into the tensor (copyFrom, out, zeroGrad), or dispose the optimizer first';
  return invalid(op, `${name} cannot be replaced while an optimizer has it; ${advice}`);
}

/** Makes an assignment throw, unless the object is sealed or inherits the property. */
function pin(op: string, { name, parameter, key, tensor }: ParameterTensor): Resource | undefined {
  const original = Object.getOwnPropertyDescriptor(parameter, key);
  if (!original?.configurable) return undefined;
  const held = pins[key].get(parameter) ?? { holders: 0, original };
  if (held.holders++ === 0) {
    pins[key].set(parameter, held);
    Object.defineProperty(parameter, key, {
      get: () => tensor,
      set(other: unknown) {
        if (other !== tensor) throw replaced(op, name);
      },
    });
  }
  return {
    dispose() {
      if (--held.holders > 0) return;
      pins[key].delete(parameter);
      // Not Object's, which would throw if the parameter has been frozen since.
      Reflect.defineProperty(parameter, key, held.original);
    },
  };
}

export class PinnedParameters {
  readonly #op: string;
  #all: readonly ParameterTensor[];
  #pins: Resource[] = [];
  /** Those that could not be pinned, and are compared before each use. */
  #loose: ParameterTensor[] = [];
  #disposalsSeen = Tensor.watchedDisposals;

  constructor(op: string, tensors: readonly ParameterTensor[]) {
    this.#op = op;
    this.#all = tensors;
    for (const entry of tensors) {
      entry.tensor.watchDisposal();
      const held = pin(op, entry);
      if (held) this.#pins.push(held);
      else this.#loose.push(entry);
    }
  }

  /** Throws if a tensor has been disposed or replaced. */
  expectIntact(op: string): void {
    if (this.#disposalsSeen !== Tensor.watchedDisposals) {
      for (const { name, tensor } of this.#all) Tensor.viewOf(op, name, tensor);
      this.#disposalsSeen = Tensor.watchedDisposals;
    }
    if (this.#loose.length === 0) return;
    this.#compareLoose();
    Capture.active?.beforeReplay.add(this.#compareLoose);
  }

  readonly #compareLoose = () => {
    for (const { name, parameter, key, tensor } of this.#loose)
      if (parameter[key] !== tensor) throw replaced(this.#op, name);
  };

  dispose(): void {
    for (const held of this.#pins) held.dispose();
    [this.#all, this.#pins, this.#loose] = [[], [], []];
  }
}
