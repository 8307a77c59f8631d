import type { Gradient } from '../../autograd/gradient.js';
import { native } from '../../runtime/addon.js';
import { expectOptions } from '../../runtime/arguments.js';
import { unexpected } from '../../runtime/errors.js';
import { INTEGERS, wideOf } from '../../tensor/dtype.js';
import { expectWithinLimits, sizeOf } from '../../tensor/shape.js';
import type { Tensor } from '../../tensor/tensor.js';
import { slot, type View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import { resultOf } from '../launch.js';

const OP = 'indexSelect';
const MAX_SORTED = 2 ** 31 - 1;

/** Adds each row of `grad` to the row of `out` that it was picked from. */
function scatterRows(out: View, accumulate: boolean, grad: View, indices: View): void {
  launch({ op: OP, place: out.storage.place }, (call) => {
    const isWritable = out.dtype === grad.dtype || out.dtype === wideOf(grad.dtype);
    const terms = isWritable ? call.input(grad) : call.copyOf(grad, undefined, out.dtype);
    const positions = call.input(indices);
    const target = call.output(out, { preserve: accumulate });
    native.indexAdd(
      call.stream,
      out.shape[0],
      sizeOf(out.shape.slice(1)),
      indices.size,
      slot(terms),
      slot(positions),
      slot(target),
      accumulate,
    );
  });
}

/** Rows of any dtype along dim 0; an index out of range raises ERR_INVALID_ARGUMENT at the next read. */
export const indexSelect = defineOp(OP, (operands, x: Tensor, indices: Tensor, options?: { out?: Tensor }): Tensor => {
  const input = operands.tensor('x', x);
  operands.atLeastDims('x', input, 1, '[rows, ...]');
  const picks = operands.tensor('indices', indices, INTEGERS);
  const { out } = expectOptions(OP, options, ['out']);
  const [rows, row] = [input.shape[0], input.shape.slice(1)];
  const shape = expectWithinLimits(OP, "the result's shape", [...picks.shape, ...row]);
  if (operands.tracked && Math.max(rows, picks.size) > MAX_SORTED)
    throw unexpected(OP, 'the numbers of rows and indices', `at most ${MAX_SORTED} for a gradient`, [rows, picks.size]);
  const given = operands.optionalWritten('out', out, [input.dtype], shape);
  return launch(
    operands,
    (call) => {
      const [values, positions] = [call.input(input), call.input(picks)];
      const result = call.output(given) ?? call.allocate(shape, input.dtype);
      native.indexSelect(call.stream, rows, sizeOf(row), picks.size, slot(values), slot(positions), slot(result));
      return resultOf(out, result);
    },
    (node, result) => {
      const gradient = node.gradientOf(input) as Gradient;
      node.save('indices', picks);
      node.derive(result, (upstream) => {
        const grad = upstream.totalView();
        gradient.writeView((target, accumulate) => {
          scatterRows(target, accumulate, grad, picks);
        });
      });
    },
  );
});
