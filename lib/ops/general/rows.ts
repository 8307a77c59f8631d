// Ops along one dim.
import { native } from '../../runtime/addon.js';
import { expectBoolean, expectOptions } from '../../runtime/arguments.js';
import { invalid, unexpected } from '../../runtime/errors.js';
import { atLeastAsWide, FLOATS, INTEGERS } from '../../tensor/dtype.js';
import { expectDim, expectWithinLimits, sizeOf } from '../../tensor/shape.js';
import { Tensor } from '../../tensor/tensor.js';
import { restride, slot } from '../../tensor/view.js';
import { defineOp, launch, NO_GRADIENT_NEEDED } from '../gateway.js';
import { resultOf } from '../launch.js';
import type { Operands } from '../operands.js';

const MAX_ARGMAX_LENGTH = 2 ** 31 - 1;

export function expectAccumulate(op: string, options: { accumulate?: boolean; out?: Tensor }): boolean {
  const accumulate = expectBoolean(op, 'accumulate', options.accumulate, false);
  if (accumulate && options.out === undefined) throw invalid(op, 'accumulate needs an out tensor to add to');
  return accumulate;
}

/** The sum along `dim`, which is dropped, or of everything. `accumulate` adds it to `out`, which may be wider than x. */
export const sum = defineOp(
  'sum',
  (operands, x: Tensor, options?: { dim?: number; out?: Tensor; accumulate?: boolean }): Tensor => {
    const { op } = operands;
    const input = operands.tensor('x', x, FLOATS);
    const chosen = expectOptions(op, options, ['dim', 'out', 'accumulate']);
    const accumulate = expectAccumulate(op, chosen);
    const dim = chosen.dim === undefined ? undefined : expectDim(op, 'dim', chosen.dim, input.shape.length);
    const before = input.shape.slice(0, dim ?? 0);
    const after = dim === undefined ? [] : input.shape.slice(dim + 1);
    const shape = [...before, ...after];
    const given = operands.optionalWritten('out', chosen.out, atLeastAsWide(input.dtype), shape);
    return launch(
      operands,
      (call) => {
        const values = call.input(input);
        const result = call.output(given, { preserve: accumulate }) ?? call.allocate(shape, input.dtype);
        native.sum(
          call.stream,
          sizeOf(before),
          dim === undefined ? input.size : input.shape[dim],
          sizeOf(after),
          slot(values),
          slot(result),
          accumulate,
        );
        return resultOf(chosen.out, result);
      },
      (node, result) => {
        const gradient = node.gradientOf(input);
        node.derive(result, (upstream) => {
          const total = upstream.totalView();
          const strides = dim === undefined ? input.shape.map(() => 0) : total.strides.toSpliced(dim, 0, 0);
          gradient?.addView(restride(total, input.shape, strides));
        });
      },
    );
  },
);

function rowsOf(operands: Operands, x: Tensor) {
  const input = operands.tensor('x', x, FLOATS);
  operands.atLeastDims('x', input, 1, '[..., length]');
  return { input, leading: input.shape.slice(0, -1), length: input.shape[input.shape.length - 1] };
}

/** Over the last dim. */
export const softmax = defineOp('softmax', (operands, x: Tensor): Tensor => {
  const { input, leading, length } = rowsOf(operands, x);
  return launch(operands, (call) => {
    const values = call.input(input);
    const result = call.allocate(input.shape, input.dtype);
    native.softmax(call.stream, sizeOf(leading), length, slot(values), slot(result));
    return Tensor.sharing(result);
  });
});

/** Over the last dim; int32. The first of equal values wins, and NaN beats every number. */
export const argmax = defineOp('argmax', (operands, x: Tensor): Tensor => {
  const { input, leading, length } = rowsOf(operands, x);
  if (length < 1 || length > MAX_ARGMAX_LENGTH)
    throw unexpected('argmax', 'the last dim of x', `from 1 to ${MAX_ARGMAX_LENGTH}`, length);
  return launch(
    operands,
    (call) => {
      const values = call.input(input);
      const result = call.allocate(leading, 'int32');
      native.argmax(call.stream, result.size, length, slot(values), slot(result));
      return Tensor.sharing(result);
    },
    NO_GRADIENT_NEEDED,
  );
});

/** Rows of any dtype along dim 0; an index out of range raises ERR_INVALID_ARGUMENT at the next read. */
export const indexSelect = defineOp(
  'indexSelect',
  (operands, x: Tensor, indices: Tensor, options?: { out?: Tensor }): Tensor => {
    const { op } = operands;
    const input = operands.tensor('x', x);
    operands.atLeastDims('x', input, 1, '[rows, ...]');
    const picks = operands.tensor('indices', indices, INTEGERS);
    const { out } = expectOptions(op, options, ['out']);
    const row = input.shape.slice(1);
    const shape = expectWithinLimits(op, "the result's shape", [...picks.shape, ...row]);
    const given = operands.optionalWritten('out', out, [input.dtype], shape);
    return launch(operands, (call) => {
      const [values, positions] = [call.input(input), call.input(picks)];
      const result = call.output(given) ?? call.allocate(shape, input.dtype);
      native.indexSelect(
        call.stream,
        input.shape[0],
        sizeOf(row),
        picks.size,
        slot(values),
        slot(positions),
        slot(result),
      );
      return resultOf(out, result);
    });
  },
);
