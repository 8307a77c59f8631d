// Random Adam state on a device, and comparisons with the reference.
import fc from 'fast-check';
import * as ws from 'warpstep';
import { adamUpdate, ReferenceAdam, VARIANTS } from '../reference/adam.mjs';
import { castValues, epsilon, smallestSubnormal } from '../reference/cast.mjs';
import { assertClose, assertSame } from './assertions.mjs';
import { ALIGNED, assertFencesIntact, bitsOf, fenced, wideOf } from './kernels.mjs';
import { Random } from './random.mjs';

/** On both sides of a vector, a warp's vectors, and one and two chunks of 2048. */
export const ADAM_SIZES = [4, 0, 1, 3, 7, 8, 9, 127, 1025, 2047, 2048, 2049, 4096, 4101];

export const ADAM_SETTINGS = fc.record({
  variant: fc.constantFrom(...VARIANTS),
  biasCorrection: fc.boolean(),
  lr: fc.constantFrom(0.1, 0.03),
  betas: fc.constantFrom([0.9, 0.999], [0.5, 0.75], [0.95, 0.9999]),
  eps: fc.constantFrom(1e-8, 0.01),
  weightDecay: fc.constantFrom(0, 0.05),
});

const draw = (size, dtype, next) => castValues(Array.from({ length: size }, next), dtype);

/** Clear of 0, where g + decay·p would cancel and m/√v would magnify the rounding. */
export function randomGradient(random, size, dtype, scale = 1) {
  return draw(size, dtype, () => scale * random.pick([-1, 1]) * random.uniform(0.5, 2));
}

/** `roundings` of the working precision, on terms of size 1 for what may cancel, and one rounding to the tensor's dtype. */
export async function assertAdamState(t, tensors, expected, { roundings = 16, working, label = '' }) {
  for (const key of ['value', 'm', 'v']) {
    const { dtype } = tensors[key];
    const error = roundings * epsilon(working ?? wideOf(dtype));
    assertClose(t, await tensors[key].read(), expected[key], {
      rtol: error + epsilon(dtype) / 2,
      atol: smallestSubnormal(dtype) + (key === 'v' ? 0 : error),
      label: `${label} ${key}`,
    });
  }
}

/**
 * One entry for apex's steps, part of the way through training, as { tensors, arrays }.
 * `offsets` maps some of value, grad, m, v and copy to where they start, in elements.
 */
export function randomEntry(random, device, spec, gradScale = 1) {
  const { size, dtype = 'float32', gradDType = dtype, stateDType = wideOf(dtype), copyDType, offsets = {} } = spec;
  const arrays = {
    value: draw(size, dtype, () => random.uniform(-2, 2)),
    grad: randomGradient(random, size, gradDType, gradScale),
    m: draw(size, stateDType, () => random.uniform(-1, 1)),
    v: draw(size, stateDType, () => random.uniform(0.25, 2)),
    ...(copyDType && { copy: Array(size).fill(3) }),
  };
  const dtypes = { value: dtype, grad: gradDType, m: stateDType, v: stateDType, copy: copyDType };
  const place = ([key, values]) => [key, fenced(values, { dtype: dtypes[key], device, offset: offsets[key] })];
  return { arrays, tensors: Object.fromEntries(Object.entries(arrays).map(place)), label: JSON.stringify(spec) };
}

/** The entry holds the reference's result of one step, and nothing else was written. */
export async function assertStepped(t, { arrays, tensors, label }, options) {
  const expected = adamUpdate(arrays, options);
  await assertAdamState(t, tensors, expected, { label });
  assertSame(t, await tensors.grad.read(), arrays.grad, `${label} grad`);
  const { copy, value } = tensors;
  if (copy && value.dtype === wideOf(value.dtype)) {
    assertSame(t, await copy.read(), castValues(await value.read(), copy.dtype), `${label} copy`);
  } else if (copy) {
    const atol = smallestSubnormal(copy.dtype) + 16 * epsilon('float32');
    assertClose(t, await copy.read(), expected.value, { dtype: copy.dtype, atol, label: `${label} copy` });
  }
  await assertFencesIntact(t, Object.values(tensors), label);
}

/** A parameter with the given values and a constant gradient. */
export function parameterOf(device, values, gradient, dtype = 'float32') {
  const options = { dtype, device };
  return { value: ws.tensor(values, options), grad: ws.full([values.length], gradient, options) };
}

/** The parameters' values and all of the optimizer's state, bit for bit. */
export function trainingBits(parameters, optimizer) {
  const values = Object.fromEntries(parameters.map(({ value }, index) => [`value.${index}`, value]));
  return bitsOf({ ...values, ...optimizer.stateDict() });
}

/** An optimizer and the reference, side by side. A spec is { size, dtype, gradDType, offset, gradOffset, group }. */
export class AdamPair {
  #random;

  /** With `groups`, the specs must be in the order of their groups. */
  constructor(device, specs, options = {}, { Optimizer = ws.FusedAdam, groups, seed = 1 } = {}) {
    this.#random = new Random(seed);
    const values = specs.map(({ size, dtype = 'float32' }) => draw(size, dtype, () => this.#random.uniform(-2, 2)));
    this.parameters = specs.map(({ dtype, gradDType = dtype, offset = ALIGNED, gradOffset = offset }, index) => ({
      value: fenced(values[index], { dtype, device, offset }),
      grad: fenced(values[index], { dtype: gradDType, device, offset: gradOffset }),
    }));
    const membersOf = (group) => this.parameters.filter((_, index) => specs[index].group === group);
    const grouped = groups?.map((settings, group) => ({ ...settings, parameters: membersOf(group) }));
    this.optimizer = new Optimizer(grouped ?? this.parameters, options);
    this.reference = new ReferenceAdam(values, options, groups && specs.map(({ group }) => groups[group]));
  }

  /** Steps both on new gradients, which `alter` may change first. */
  step(alter) {
    const { lossScale } = this.reference;
    const grads = this.parameters.map(({ grad }) => randomGradient(this.#random, grad.size, grad.dtype, lossScale));
    alter?.(grads);
    this.parameters.forEach(({ grad }, index) => grad.write(Float64Array.from(grads[index])));
    this.optimizer.step();
    this.reference.step(grads);
  }

  async assertAgree(t) {
    const { optimizer, reference, parameters } = this;
    const { gradNorm, ...counters } = await optimizer.stats();
    const { steps, skippedSteps, lossScale } = reference;
    t.deepEqual(counters, { steps, skippedSteps, lossScale });
    // The norm is a sum over every element, as accurate as the narrowest gradient's working precision.
    const normRoundings = 16 + Math.sqrt(parameters.reduce((total, { value }) => total + value.size, 0));
    const allWide = parameters.every(({ value }) => value.dtype === 'float64');
    const normPrecision = allWide ? 'float64' : 'float32';
    if (reference.options.skipNonFinite !== false && Number.isFinite(reference.gradNorm)) {
      const rtol = normRoundings * epsilon(normPrecision);
      assertClose(t, [gradNorm], [reference.gradNorm], { rtol, label: 'gradNorm' });
    }

    const clips = reference.options.maxGradNorm !== undefined;
    const accuracy = {
      roundings: 16 * steps + (clips ? normRoundings : 0),
      working: clips ? normPrecision : undefined,
    };
    const state = optimizer.fullStateDict?.() ?? optimizer.stateDict();
    for (const [index, { value, grad }] of parameters.entries()) {
      const [master, m, v] = ['master', 'exp_avg', 'exp_avg_sq'].map((field) => state[`state.${index}.${field}`]);
      const label = `parameter ${index} (${value.size} of ${value.dtype}, gradient in ${grad.dtype})`;
      t.is(master?.dtype, value.dtype === wideOf(value.dtype) ? undefined : 'float32', label);
      await assertAdamState(t, { value: master ?? value, m, v }, reference.states[index], { ...accuracy, label });
      if (master) assertSame(t, await value.read(), castValues(await master.read(), value.dtype), label);
      await assertFencesIntact(t, [value, grad], label);
    }
  }
}
