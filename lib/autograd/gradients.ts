import {
  callSynchronous,
  expectArray,
  expectBoolean,
  expectNumber,
  expectObject,
  expectOptions,
  FINITE,
  type Synchronous,
} from '../runtime/arguments.js';
import { invalid, show, unexpected } from '../runtime/errors.js';
import { scope } from '../runtime/scope.js';
import { strict } from '../runtime/strict.js';
import { FLOATS, NUMBERS } from '../tensor/dtype.js';
import { findOverlap } from '../tensor/overlap.js';
import { recording } from '../tensor/recording.js';
import { sameShape } from '../tensor/shape.js';
import { type Scalar, Tensor } from '../tensor/tensor.js';
import { repeatsElements, type View } from '../tensor/view.js';
import { OP, type Seed } from './gradient.js';
import { announceComplete } from './observers.js';
import { expectLearnable, type Parameter } from './parameter.js';
import { joinSideStream } from './side-stream.js';
import { Tape } from './tape.js';

export interface GradientsOptions {
  /**
   * The gradient of the loss itself, which is where a loss scale goes.
   * @defaultValue 1
   */
  gradOutput?: Scalar;
  /**
   * Adds to each `grad` in place of overwriting it.
   * @defaultValue false
   */
  accumulate?: boolean;
}

function expectFloats(name: string, tensor: unknown): View {
  const view = Tensor.viewOf(OP, name, tensor);
  if (!FLOATS.includes(view.dtype)) throw unexpected(OP, `the dtype of ${name}`, FLOATS.join(' or '), view.dtype);
  return view;
}

/** Each value's gradient. A parameter that is listed twice, as tied weights are, counts once. */
function expectParameters(parameters: readonly Parameter[]): Map<View, View> {
  const grads = new Map<View, View>();
  const positions: number[] = [];
  expectArray(OP, 'parameters', parameters).forEach((parameter, index) => {
    const name = `parameters[${index}]`;
    const value = expectLearnable(OP, `${name}.value`, expectObject(OP, name, parameter).value);
    const grad = expectFloats(`${name}.grad`, parameter.grad);
    const isWritable = grad.flags === 0 && !repeatsElements(grad);
    if (!isWritable || !sameShape(grad.shape, value.shape) || grad.storage.place !== value.storage.place) {
      const wanted = `of shape ${show(value.shape)} on ${value.storage.place.name}, holding each element once and as it is`;
      throw unexpected(OP, `${name}.grad`, wanted, parameter.grad);
    }
    if (grads.get(value) === grad) return;
    if (grads.has(value)) throw invalid(OP, `${name} has the value of an earlier parameter, with another grad`);
    grads.set(value, grad);
    positions.push(index);
  });
  const views = [...grads.values(), ...grads.keys()];
  const shareStorage = new Set(views.map(({ storage }) => storage)).size < views.length;
  const clash = shareStorage && findOverlap(views, views.length);
  if (clash) {
    const [first, second] = clash.map(
      (i) => `parameters[${positions[i % grads.size]}].${i < grads.size ? 'grad' : 'value'}`,
    );
    throw invalid(OP, `${first} and ${second} overlap in memory`);
  }
  return grads;
}

function expectSeed(gradOutput: unknown): Seed {
  if (!(gradOutput instanceof Tensor)) return expectNumber(OP, 'gradOutput', gradOutput, FINITE, 1);
  const view = Tensor.viewOf(OP, 'gradOutput', gradOutput);
  if (view.size !== 1 || !NUMBERS.includes(view.dtype))
    throw unexpected(OP, 'gradOutput', 'a number or a tensor of one', gradOutput);
  return view;
}

function expectLoss(result: unknown): View {
  const loss = result instanceof Tensor ? result : (result as { loss?: unknown } | null | undefined)?.loss;
  if (!(loss instanceof Tensor)) throw unexpected(OP, 'the result of fn', 'a Tensor or { loss: Tensor }', result);
  const view = expectFloats('the loss', loss);
  if (view.size !== 1)
    throw unexpected(OP, 'the shape of the loss', 'that of one element; take its sum or mean', view.shape);
  return view;
}

let running = false;

/**
 * Runs `fn`, then its backward pass, and writes each parameter's `grad` in place (zeros if the loss does not depend on
 * it). Like `scope`, it frees everything but what `fn` returns: the loss, or an object that has it as `loss`.
 */
export const gradients = strict(function gradients<T extends Tensor | { loss: Tensor }>(
  parameters: readonly Parameter[],
  fn: Synchronous<T>,
  options?: GradientsOptions,
): T {
  if (running) throw invalid(OP, 'calls do not nest, since there are no second-order gradients');
  const grads = expectParameters(parameters);
  const chosen = expectOptions(OP, options, ['gradOutput', 'accumulate']);
  const accumulate = expectBoolean(OP, 'accumulate', chosen.accumulate, false);
  const tape = new Tape(expectSeed(chosen.gradOutput), grads, accumulate);
  // The backward pass needs these even if `fn` disposes them.
  const held = [...grads.values(), ...(typeof tape.seed === 'number' ? [] : [tape.seed])].map(({ storage }) =>
    storage.hold(),
  );

  running = true;
  try {
    return scope<[T]>(() => {
      recording.active = tape;
      // The inner scope frees what no node has saved before the backward pass begins.
      const [result] = scope<[T]>(() => [callSynchronous(OP, fn)]);
      const loss = tape.gradientOf(OP, 'the loss', expectLoss(result));
      recording.active = undefined;
      tape.backward(loss, announceComplete);
      return [result];
    })[0];
  } finally {
    recording.active = undefined;
    running = false;
    joinSideStream();
    tape.dispose();
    for (const storage of held) storage.dispose();
  }
});
