// What the built-in layers share: their options, initial values and checked fields.
import { type Parameter, parameter } from '../autograd/parameter.js';
import { add, mul } from '../ops/general/index.js';
import { rand } from '../ops/random/index.js';
import { expectChoice, expectNumber, INTEGER } from '../runtime/arguments.js';
import { refuseInCapture } from '../runtime/capture.js';
import { type Device, placeOf } from '../runtime/device.js';
import { show, unexpected } from '../runtime/errors.js';
import { collecting, scope } from '../runtime/scope.js';
import { strict } from '../runtime/strict.js';
import { type DType, FLOATS } from '../tensor/dtype.js';
import { sameShape, type Shape } from '../tensor/shape.js';
import type { Tensor } from '../tensor/tensor.js';
import { isParameter } from './members.js';

export interface Placement {
  /**
   * The dtype of the parameters.
   * @defaultValue 'float32'
   */
  dtype?: DType;
  /**
   * Where the parameters live.
   * @defaultValue `defaultDevice()`
   */
  device?: Device;
}

export interface Seeded {
  /**
   * Fixes this layer's random values.
   * @defaultValue the next of a sequence that is the same in every process; see `manualSeed`
   */
  seed?: number;
}

export const PLACEMENT_OPTIONS = ['dtype', 'device'];
export const SEEDED_OPTIONS = [...PLACEMENT_OPTIONS, 'seed'];

/** The n-th of a sequence of 53-bit seeds, by a Weyl sequence. The generators scramble them further. */
export function deriveSeed(seed: number, n: number): number {
  return Number(BigInt.asUintN(64, (BigInt(seed) * 0x100000001n + BigInt(n) + 1n) * 0x9e3779b97f4a7c15n) >> 11n);
}

let sequence = { seed: 0, taken: 0 };

/** Restarts the sequence of seeds that layers take as they are made. A process starts with `manualSeed(0)`. */
export const manualSeed = strict(function manualSeed(seed: number): void {
  sequence = { seed: expectNumber('manualSeed', 'seed', seed, INTEGER), taken: 0 };
});

export function takeSeed(op: string, given: unknown): number {
  return given === undefined ? deriveSeed(sequence.seed, sequence.taken++) : expectNumber(op, 'seed', given, INTEGER);
}

export function expectPlacement(op: string, { dtype, device }: Placement): Required<Placement> {
  return { dtype: expectChoice(op, 'dtype', dtype, FLOATS, 'float32'), device: placeOf(op, device).name };
}

/** What `make` returns belongs to no scope. If it throws, nothing is left. */
export function makeState<T>(op: string, make: () => T): T {
  refuseInCapture(op, 'every replay would reset its state');
  return collecting(undefined, () => scope(() => [make()])[0]);
}

/** PyTorch's start for a weight or bias: uniform within ±1/√fanIn. */
export function uniform(shape: Shape, fanIn: number, seed: number, { dtype, device }: Placement): Tensor {
  const bound = 1 / Math.sqrt(fanIn);
  const values = rand(shape, { seed, device });
  mul(values, 2 * bound, { out: values });
  add(values, -bound, { out: values });
  return values.dtype === dtype ? values : values.to({ dtype });
}

export function uniformBias(outputs: number, fanIn: number, seed: number, placement: Placement): Parameter {
  return parameter(uniform([outputs], fanIn, deriveSeed(seed, 0), placement));
}

/** A public field whose every value, the first included, goes through `check`. */
export function defineField(layer: object, key: string, first: unknown, check: (value: unknown) => unknown): void {
  let value = check(first);
  Object.defineProperty(layer, key, {
    enumerable: true,
    get: () => value,
    set(next: unknown) {
      value = check(next);
    },
  });
}

/** Gives a layer its `weight`, and its `bias` if it can have one. Others of the same shapes may be assigned, to tie them. */
export function defineParameters(op: string, layer: object, made: { weight: Parameter; bias?: Parameter }): void {
  const { shape } = made.weight.value;
  const shaped = (name: string, wanted: Shape, value: unknown) => {
    if (isParameter(value) && sameShape(value.value.shape, wanted)) return value;
    throw unexpected(op, name, `a parameter of shape ${show(wanted)}`, isParameter(value) ? value.value : value);
  };
  defineField(layer, 'weight', made.weight, (value) => shaped('weight', shape, value));
  if ('bias' in made)
    defineField(layer, 'bias', made.bias, (value) => (value === undefined ? value : shaped('bias', [shape[0]], value)));
}
