import { native } from '../runtime/addon.js';
import { expectOptions } from '../runtime/arguments.js';
import { unexpected } from '../runtime/errors.js';
import { addInto } from '../tensor/arithmetic.js';
import { fill } from '../tensor/copy.js';
import { atLeastAsWide, type DType, FLOATS, wideOf } from '../tensor/dtype.js';
import { broadcast } from '../tensor/reshaping.js';
import { expectWithinLimits, sizeOf } from '../tensor/shape.js';
import type { Tensor } from '../tensor/tensor.js';
import { isPlain, slot, type View } from '../tensor/view.js';
import { launch } from './gateway.js';
import { type Launch, resultOf } from './launch.js';
import { Operands } from './operands.js';
import { expectAccumulate } from './general/rows.js';

const OPTIONS = ['out', 'bias', 'accumulate'];
const MAX_EXTENT = 2 ** 31 - 1;

/** A factor in the dtype that it is multiplied in. A transposed view stays where it lies. */
function factor(call: Launch, view: View, wide: DType): View {
  if (wideOf(view.dtype) !== wide) return call.copyOf(view, undefined, wide);
  const transposed = view.shape.length === 2 && view.strides[0] === 1 && !isPlain(view);
  return call.input(view, transposed ? [1, view.shape[0]] : undefined);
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
  const last = left.shape.length - 1;
  const extents = left.shape.slice();
  extents[last] = 1;
  const m = sizeOf(extents);
  const k = left.shape[last];
  const n = (extents[last] = right.shape[1]);
  if (right.shape.length !== 2 || right.shape[0] !== k)
    throw unexpected(op, 'the shape of b', `[${k}, N]`, right.shape);
  if (Math.max(m, k, n) > MAX_EXTENT) throw unexpected(op, 'M, K and N', `at most ${MAX_EXTENT}`, [m, k, n]);
  const chosen = expectOptions(op, options, OPTIONS);
  const accumulate = expectAccumulate(op, chosen);
  const shape = expectWithinLimits(op, "the result's shape", extents);
  const bias = operands.optional('bias', chosen.bias, FLOATS, [n]);
  const given =
    chosen.out === undefined ? undefined : operands.written('out', chosen.out, atLeastAsWide(left.dtype), shape);

  return launch(operands, (call) => {
    const result = given ?? call.allocate(shape, left.dtype);
    if (result.size === 0) return resultOf(chosen.out, result);
    const wide = wideOf(result.dtype);
    const first = factor(call, left, wide);
    const second = factor(call, right, wide);
    const addend = call.input(bias);
    const target = call.output(result, { preserve: accumulate });
    // cuBLAS may round a product to 16 bits before it adds to it, so such sums are made here.
    const product = (addend || accumulate) && target.dtype !== wide ? call.allocate(shape, wide) : target;
    const inPlace = accumulate && product === target;
    if (k > 0)
      native.matmul(
        call.stream,
        m,
        n,
        k,
        slot(first),
        !isPlain(first),
        slot(second),
        !isPlain(second),
        slot(product),
        inPlace,
      );
    else if (!inPlace) fill(op, product, 0);
    const addsOld = accumulate && !inPlace;
    if (addend) addInto(op, addsOld ? product : target, product, broadcast(op, 'bias', addend, shape));
    if (addsOld) addInto(op, target, product, target);
    return resultOf(chosen.out, result);
  });
}
