import { type Parameter, parameter } from '../autograd/parameter.js';
import { indexSelect } from '../ops/general/index.js';
import { matmul } from '../ops/matmul.js';
import { COUNT, expectBoolean, expectNumber, expectOptions } from '../runtime/arguments.js';
import { unexpected } from '../runtime/errors.js';
import { scope } from '../runtime/scope.js';
import { expectAtMost, strictClass } from '../runtime/strict.js';
import { randn } from '../ops/random/index.js';
import { Tensor } from '../tensor/tensor.js';
import {
  defineParameters,
  expectPlacement,
  makeState,
  type Placement,
  type Seeded,
  SEEDED_OPTIONS,
  takeSeed,
  uniform,
  uniformBias,
} from './building.js';
import { Module, SETTINGS } from './module.js';

export interface LinearOptions extends Placement, Seeded {
  /**
   * Whether it adds a learnt bias.
   * @defaultValue true
   */
  bias?: boolean;
}

/** x [..., inputs] times the transpose of `weight`, plus `bias`. */
export class Linear extends Module {
  /** [outputs, inputs] */
  declare weight: Parameter;
  declare bias: Parameter | undefined;

  constructor(inputs: number, outputs: number, options?: LinearOptions) {
    super();
    const op = 'Linear';
    expectAtMost(op, 3, arguments);
    const shape = [expectNumber(op, 'outputs', outputs, COUNT), expectNumber(op, 'inputs', inputs, COUNT)];
    const chosen = expectOptions(op, options, [...SEEDED_OPTIONS, 'bias']);
    const biased = expectBoolean(op, 'bias', chosen.bias, true);
    const placement = expectPlacement(op, chosen);
    const made = makeState(op, () => {
      const seed = takeSeed(op, chosen.seed);
      return {
        weight: parameter(uniform(shape, inputs, seed, placement)),
        bias: biased ? uniformBias(outputs, inputs, seed, placement) : undefined,
      };
    });
    defineParameters(op, this, made);
  }

  forward(x: Tensor): Tensor {
    const op = 'Linear.forward';
    const { shape, dtype } = Tensor.viewOf(op, 'x', x);
    const { value } = this.weight;
    const weight = Tensor.viewOf(op, 'weight', value);
    if (shape.at(-1) !== weight.shape[1]) throw unexpected(op, 'the shape of x', `[..., ${weight.shape[1]}]`, shape);
    if (dtype !== weight.dtype) throw unexpected(op, 'the dtype of x', `the weight's, ${weight.dtype}`, dtype);
    const product = (rows: Tensor) => matmul(rows, value.transpose(), { bias: this.bias?.value });
    return scope(() => (shape.length > 1 ? product(x) : product(x.reshape([1, -1])).reshape([-1])));
  }

  /** @internal */
  override [SETTINGS](): unknown[] {
    return [...this.weight.value.shape.toReversed(), this.bias ? {} : { bias: false }];
  }
}

/** A table of vectors: integer indices of any shape give [..., width]. */
export class Embedding extends Module {
  /** [rows, width] */
  declare weight: Parameter;

  constructor(rows: number, width: number, options?: Placement & Seeded) {
    super();
    const op = 'Embedding';
    expectAtMost(op, 3, arguments);
    const shape = [expectNumber(op, 'rows', rows, COUNT), expectNumber(op, 'width', width, COUNT)];
    const chosen = expectOptions(op, options, SEEDED_OPTIONS);
    const placement = expectPlacement(op, chosen);
    const weight = makeState(op, () => parameter(randn(shape, { ...placement, seed: takeSeed(op, chosen.seed) })));
    defineParameters(op, this, { weight });
  }

  forward(indices: Tensor): Tensor {
    return indexSelect(this.weight.value, indices);
  }

  /** @internal */
  override [SETTINGS](): unknown[] {
    return [...this.weight.value.shape];
  }
}

strictClass(Linear, { sealed: {} });
strictClass(Embedding, { sealed: {} });
