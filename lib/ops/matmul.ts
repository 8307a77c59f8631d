import { native } from '../runtime/addon.js';
import { expectOptions } from '../runtime/arguments.js';
import { unexpected } from '../runtime/errors.js';
import { copy, fill } from '../tensor/copy.js';
import { atLeastAsWide, FLOATS, wideOf } from '../tensor/dtype.js';
import { broadcast } from '../tensor/reshaping.js';
import { expectShape, sizeOf } from '../tensor/shape.js';
import type { Tensor } from '../tensor/tensor.js';
import { isPlain, scalarSlot, slot, type View } from '../tensor/view.js';
import { ADD } from './elementwise.js';
import { type Launch, launch, resultOf } from './launch.js';
import { Operands } from './operands.js';
import { expectAccumulate } from './rows.js';

const OPTIONS = ['out', 'bias', 'accumulate'];
const MAX_EXTENT = 2 ** 31 - 1;

/** A transposed view is multiplied where it lies. */
function matrix(call: Launch, view: View): { view: View; transposed: boolean } {
  const transposed = view.shape.length === 2 && !isPlain(view) && view.strides[0] === 1;
  return { view: call.input(view, transposed ? [1, view.shape[0]] : undefined), transposed };
}

/**
 * a [..., K] times b [K, N], plus `bias` [N]. `accumulate` adds the result to `out`, which may be wider than the inputs.
 * On a GPU it uses cuBLAS.
 */
export function matmul(a: Tensor, b: Tensor, options?: { out?: Tensor; bias?: Tensor; accumulate?: boolean }): Tensor {
  const op = 'matmul';
  const operands = new Operands(op);
  const left = operands.tensor('a', a, FLOATS);
  operands.atLeastDims('a', left, 2, '[..., M, K]');
  const right = operands.tensor('b', b, [left.dtype]);
  const leading = left.shape.slice(0, -1);
  const [m, k, n] = [sizeOf(leading), left.shape[leading.length], right.shape[1]];
  if (right.shape.length !== 2 || right.shape[0] !== k)
    throw unexpected(op, 'the shape of b', `[${k}, N]`, right.shape);
  if (Math.max(m, k, n) > MAX_EXTENT) throw unexpected(op, 'M, K and N', `at most ${MAX_EXTENT}`, [m, k, n]);
  const chosen = expectOptions(op, options, OPTIONS);
  const accumulate = expectAccumulate(op, chosen);
  const shape = expectShape(op, "the result's shape", [...leading, n]);
  const bias = operands.optional('bias', chosen.bias, FLOATS, [n]);
  const given =
    chosen.out === undefined ? undefined : operands.written('out', chosen.out, atLeastAsWide(left.dtype), shape);

  return launch(operands, (call) => {
    const result = given ?? call.allocate(shape, left.dtype);
    const factor = (view: View) =>
      matrix(
        call,
        result.dtype === 'float64' && view.dtype !== 'float64' ? call.copyOf(view, undefined, 'float64') : view,
      );
    const [first, second, addend] = [factor(left), factor(right), call.input(bias)];
    // The product is added to what the output holds, so that starting value must not have been rounded.
    const startsExact = !addend || (!accumulate && addend.dtype === result.dtype);
    const sums = call.output(result, {
      preserve: accumulate,
      dtype: startsExact ? result.dtype : wideOf(result.dtype),
    });
    if (sums.size === 0) return resultOf(chosen.out, result);
    if (addend && accumulate) {
      const spread = broadcast(op, 'bias', call.copyOf(addend, undefined, sums.dtype), shape);
      native.elementwise(call.stream, ADD, slot(sums), slot(sums), slot(spread), scalarSlot(0));
    } else if (addend) {
      copy(op, sums, addend);
    }
    const started = accumulate || addend !== undefined;
    if (k > 0)
      native.matmul(
        call.stream,
        m,
        n,
        k,
        slot(first.view),
        first.transposed,
        slot(second.view),
        second.transposed,
        slot(sums),
        started,
      );
    else if (!started) fill(op, sums, 0);
    return resultOf(chosen.out, result);
  });
}
