// Layers over [N, C, H, W].
import { type Parameter, parameter } from '../autograd/parameter.js';
import { conv2d, type ConvOptions, maxPool2d, type Pair, type PoolOptions } from '../ops/images/index.js';
import { expectPair } from '../ops/images/windows.js';
import { COUNT, expectBoolean, expectChoice, expectNumber, expectOptions } from '../runtime/arguments.js';
import { unexpected } from '../runtime/errors.js';
import { expectAtMost, strictClass } from '../runtime/strict.js';
import type { Tensor } from '../tensor/tensor.js';
import {
  defineParameters,
  expectPlacement,
  makeState,
  SEEDED_OPTIONS,
  takeSeed,
  uniform,
  uniformBias,
} from './building.js';
import type { LinearOptions } from './linear.js';
import { Module, SETTINGS } from './module.js';

export type Conv2dOptions = LinearOptions & ConvOptions;

const LOWEST = { size: 1, stride: 1, padding: 0, dilation: 1 } as const;

/** Those of the window's settings that were given, checked and copied. */
function expectWindow(op: string, given: Partial<Record<keyof typeof LOWEST, Pair>>): typeof given {
  const entries = Object.entries(LOWEST).flatMap(([name, lowest]): [string, Pair][] => {
    const value = given[name as keyof typeof LOWEST];
    if (value === undefined) return [];
    const [rows, columns] = expectPair(op, name, value, lowest);
    return [[name, rows === columns ? rows : [rows, columns]]];
  });
  return Object.fromEntries(entries);
}

/** `conv2d` with a weight that lies channels-last in memory. */
export class Conv2d extends Module {
  /** [outputs, inputs / groups, rows, columns] */
  declare weight: Parameter;
  declare bias: Parameter | undefined;
  readonly #options: ConvOptions;

  constructor(inputs: number, outputs: number, size: Pair, options?: Conv2dOptions) {
    super();
    const op = 'Conv2d';
    expectAtMost(op, 4, arguments);
    expectNumber(op, 'inputs', inputs, COUNT);
    expectNumber(op, 'outputs', outputs, COUNT);
    const [rows, columns] = expectPair(op, 'size', size, 1);
    const known = [...SEEDED_OPTIONS, 'bias', 'stride', 'padding', 'dilation', 'groups', 'activation'];
    const chosen = expectOptions(op, options, known);
    const groups = expectNumber(op, 'groups', chosen.groups, COUNT, 1);
    if (inputs % groups !== 0 || outputs % groups !== 0)
      throw unexpected(op, 'groups', `a divisor of ${inputs} inputs and ${outputs} outputs`, groups);
    this.#options = expectWindow(op, chosen);
    if (groups > 1) this.#options.groups = groups;
    if (chosen.activation !== undefined)
      this.#options.activation = expectChoice(op, 'activation', chosen.activation, ['relu'] as const);
    const biased = expectBoolean(op, 'bias', chosen.bias, true);
    const placement = expectPlacement(op, chosen);
    const made = makeState(op, () => {
      const seed = takeSeed(op, chosen.seed);
      const fanIn = (rows * columns * inputs) / groups;
      const stored = uniform([outputs, rows, columns, inputs / groups], fanIn, seed, placement);
      return {
        weight: parameter(stored.permute([0, 3, 1, 2])),
        bias: biased ? uniformBias(outputs, fanIn, seed, placement) : undefined,
      };
    });
    defineParameters(op, this, made);
  }

  forward(x: Tensor): Tensor {
    return conv2d(x, this.weight.value, { ...this.#options, bias: this.bias?.value });
  }

  /** @internal */
  override [SETTINGS](): unknown[] {
    const [outputs, inputs, rows, columns] = this.weight.value.shape;
    const options = this.bias ? this.#options : { ...this.#options, bias: false };
    return [inputs * (this.#options.groups ?? 1), outputs, rows === columns ? rows : [rows, columns], options];
  }
}

/** `maxPool2d` as a module. */
export class MaxPool2d extends Module {
  readonly #options: PoolOptions;

  constructor(size: Pair, options?: Omit<PoolOptions, 'size'>) {
    super();
    const op = 'MaxPool2d';
    expectAtMost(op, 2, arguments);
    expectPair(op, 'size', size, 1);
    this.#options = expectWindow(op, { ...expectOptions(op, options, ['stride', 'padding']), size }) as PoolOptions;
  }

  forward(x: Tensor): Tensor {
    return maxPool2d(x, this.#options);
  }

  /** @internal */
  override [SETTINGS](): unknown[] {
    const { size, ...options } = this.#options;
    return [size, options];
  }
}

strictClass(Conv2d, { sealed: {} });
strictClass(MaxPool2d, { sealed: {} });
