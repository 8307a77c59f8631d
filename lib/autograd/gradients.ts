import {
  callSynchronous,
  expectBoolean,
  expectNumber,
  expectOptions,
  FINITE,
  type Synchronous,
} from '../runtime/arguments.js';
import { invalid, unexpected } from '../runtime/errors.js';
import { scoped } from '../runtime/scope.js';
import { strict } from '../runtime/strict.js';
import { NUMBERS } from '../tensor/dtype.js';
import { recording } from '../tensor/recording.js';
import { type Scalar, Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';
import { OP, type Seed } from './gradient.js';
import type { Parameter } from './parameter.js';
import { expectFloats, ParameterList } from './parameter-list.js';
import { joinSideStream } from './side-stream.js';
import { Tape } from './tape.js';

const OPTIONS = ['gradOutput', 'accumulate'];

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
  const list = ParameterList.of(parameters);
  const chosen = expectOptions(OP, options, OPTIONS);
  const accumulate = expectBoolean(OP, 'accumulate', chosen.accumulate, false);
  const tape = new Tape(expectSeed(chosen.gradOutput), list, accumulate);

  running = true;
  try {
    return scoped(() => {
      recording.active = tape;
      // The inner scope frees what no node has saved before the backward pass begins.
      const result = scoped<T>(() => callSynchronous(OP, fn));
      const loss = tape.gradientOf(OP, 'the loss', expectLoss(result));
      recording.active = undefined;
      tape.backward(loss);
      return result;
    });
  } finally {
    recording.active = undefined;
    running = false;
    joinSideStream();
    tape.dispose();
  }
});
