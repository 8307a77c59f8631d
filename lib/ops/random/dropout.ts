import { native } from '../../runtime/addon.js';
import { expectNumber, expectOptions, FRACTION } from '../../runtime/arguments.js';
import { unexpected } from '../../runtime/errors.js';
import { FLOATS } from '../../tensor/dtype.js';
import { Tensor } from '../../tensor/tensor.js';
import { denseStrides, optionalSlot, slot, type View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import type { Launch } from '../launch.js';
import { RandomGenerator } from './generator.js';

export interface DropoutOptions {
  /** The probability that an element is dropped. */
  p: number;
  /** On the device of `x`. */
  generator: RandomGenerator;
}

const OPTIONS = ['p', 'generator'];

/**
 * Zeroes each element with probability `p`, and scales the others by 1 / (1 − p). The result keeps the layout of `x`.
 * No mask is stored: the backward pass draws it again.
 */
export const dropout = defineOp('dropout', (operands, x: Tensor, options: DropoutOptions): Tensor => {
  const { op } = operands;
  const input = operands.tensor('x', x, FLOATS);
  const chosen = expectOptions(op, options, OPTIONS);
  const p = expectNumber(op, 'p', chosen.p, FRACTION);
  const { state, subsequence } = RandomGenerator.sourceOf(op, chosen.generator);
  if (state.storage.place !== operands.place)
    throw unexpected(op, 'the device of generator', operands.place.name, state.storage.place.name);

  // The mask follows the order of memory, so both passes use one layout.
  const strides = denseStrides(input);
  const applyMask = (call: Launch, values: View, from: View, used?: View) => {
    const source = call.input(values, strides);
    const out = call.allocate(input.shape, input.dtype, strides);
    // The state that was used has the subsequence mixed in already.
    const isNewDraw = from === state;
    native.dropout(
      call.stream,
      slot(from),
      isNewDraw ? subsequence : 0n,
      isNewDraw,
      out.size,
      slot(source),
      slot(out),
      p,
      optionalSlot(used),
    );
    return Tensor.sharing(out);
  };

  let usedState: Tensor | undefined;
  const forward = (call: Launch) => {
    const used = operands.tracked && call.allocate(state.shape, state.dtype);
    usedState = used && Tensor.sharing(used);
    return applyMask(call, input, state, used);
  };
  return launch(operands, forward, (node, result) => {
    const gradient = node.gradientOf(input);
    const used = Tensor.viewOf(op, 'the state', node.save('the state', usedState as Tensor));
    node.derive(result, (upstream) => {
      gradient?.add(launch(operands, (call) => applyMask(call, upstream.totalView(), used)));
    });
  });
});
