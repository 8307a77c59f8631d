// Tensors of random values.
import { randomBytes } from 'node:crypto';
import { native } from '../../runtime/addon.js';
import { expectChoice, expectNumber, expectOptions, INTEGER, NON_NEGATIVE } from '../../runtime/arguments.js';
import { refuseInCapture, WOULD_FREEZE } from '../../runtime/capture.js';
import { codesOf } from '../../runtime/enums.js';
import { invalid, unexpected } from '../../runtime/errors.js';
import { streamFor } from '../../runtime/stream.js';
import { FLOATS } from '../../tensor/dtype.js';
import { expectShape, type Shape } from '../../tensor/shape.js';
import { createTensor, type Tensor, TENSOR_OPTIONS, type TensorOptions } from '../../tensor/tensor.js';
import { optionalSlot, slot } from '../../tensor/view.js';
import { defineOp } from '../gateway.js';
import { RandomGenerator } from './generator.js';

export interface RandomOptions extends TensorOptions {
  /** Gives the same values on every call, device and rank. With neither this nor a generator, each call differs. */
  seed?: number;
  /** Draws the generator's next values, on its device. */
  generator?: RandomGenerator;
}

const DISTRIBUTIONS = codesOf('Distribution', ['uniform', 'normal', 'seededNormal']);
const UNIFORM_OPTIONS = [...TENSOR_OPTIONS, 'seed', 'generator'];
const NORMAL_OPTIONS = [...UNIFORM_OPTIONS, 'std'];

function seedOf(op: string, seed: unknown): bigint {
  if (seed !== undefined) return BigInt.asUintN(64, BigInt(expectNumber(op, 'seed', seed, INTEGER)));
  refuseInCapture(`${op} without a seed`, `${WOULD_FREEZE}; pass a generator`);
  return randomBytes(8).readBigUInt64LE();
}

function draw(op: string, distribution: number, shape: Shape, chosen: RandomOptions, std: number): Tensor {
  expectChoice(op, 'dtype', chosen.dtype, FLOATS, 'float32');
  if (chosen.seed !== undefined && chosen.generator !== undefined)
    throw invalid(op, 'expected a seed or a generator, got both');
  const source = chosen.generator === undefined ? undefined : RandomGenerator.sourceOf(op, chosen.generator);
  const [state, seed] = source ? [source.state, source.subsequence] : [undefined, seedOf(op, chosen.seed)];
  return createTensor(op, expectShape(op, 'shape', shape), chosen, 'float32', state?.storage.place, (view) => {
    const { place } = view.storage;
    if (state && state.storage.place !== place)
      throw unexpected(op, 'the device of generator', place.name, state.storage.place.name);
    native.fillRandom(streamFor(op, place), optionalSlot(state), seed, distribution, view.size, slot(view), std);
  });
}

/** Uniform values in [0, 1). */
export const rand = defineOp('rand', ({ op }, shape: Shape, options?: RandomOptions): Tensor =>
  draw(op, DISTRIBUTIONS.uniform, shape, expectOptions(op, options, UNIFORM_OPTIONS), 1),
);

/** Normal values with mean 0 and deviation `std`, 1 unless told. Devices agree on them to rounding. */
export const randn = defineOp('randn', ({ op }, shape: Shape, options?: RandomOptions & { std?: number }): Tensor => {
  const chosen = expectOptions(op, options, NORMAL_OPTIONS);
  const distribution = chosen.seed === undefined ? DISTRIBUTIONS.normal : DISTRIBUTIONS.seededNormal;
  return draw(op, distribution, shape, chosen, expectNumber(op, 'std', chosen.std, NON_NEGATIVE, 1));
});
