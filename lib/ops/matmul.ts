import { expectOptions } from '../runtime/arguments.js';
import { show, unexpected } from '../runtime/errors.js';
import { atLeastAsWide, FLOATS } from '../tensor/dtype.js';
import { transpose } from '../tensor/reshaping.js';
import { broadcastShapes, expectWithinLimits, type Shape, sizeOf } from '../tensor/shape.js';
import type { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';
import { defineOp, type Derivative, launch } from './gateway.js';
import { asMatrices, multiply, multiplyAndSum } from './gemm.js';
import { MAX_EXTENT } from './gemm-methods.js';
import { expectAccumulate } from './general/reductions.js';
import { resultOf } from './launch.js';

const OP = 'matmul';
const OPTIONS = ['out', 'bias', 'accumulate'];

export interface MatmulOptions {
  /** Where the result goes. It may be an input, or of a wider dtype. */
  out?: Tensor;
  /** [N], of any float dtype. It is added to each row before the result is rounded. */
  bias?: Tensor;
  /**
   * Adds the result to what `out` holds.
   * @defaultValue false
   */
  accumulate?: boolean;
}

function resultShape(a: Shape, b: Shape): Shape {
  const k = a[a.length - 1];
  const n = b[b.length - 1];
  if (b[b.length - 2] !== k) throw unexpected(OP, 'the shape of b', `[${b.length > 2 ? '..., ' : ''}${k}, N]`, b);
  const shape = b.length === 2 ? a.slice() : batchShape(a, b).concat(a[a.length - 2], 1);
  shape[shape.length - 1] = 1;
  // A single b multiplies all of a's rows as one matrix.
  const m = b.length === 2 ? sizeOf(shape) : a[a.length - 2];
  if (Math.max(m, k, n) > MAX_EXTENT) throw unexpected(OP, 'M, K and N', `at most ${MAX_EXTENT}`, [m, k, n]);
  shape[shape.length - 1] = n;
  return expectWithinLimits(OP, "the result's shape", shape);
}

function batchShape(a: Shape, b: Shape): Shape {
  const [ofA, ofB] = [a.slice(0, -2), b.slice(0, -2)];
  const shape = broadcastShapes(ofA, ofB);
  if (!shape) throw unexpected(OP, 'the leading dims of b', `ones that broadcast with ${show(ofA)}`, ofB);
  return shape;
}

function derivative(a: View, b: View, bias: View | undefined): Derivative<Tensor> {
  return (node, result) => {
    const aGrad = node.gradientOf(a);
    const bGrad = node.gradientOf(b);
    const biasGrad = node.gradientOf(bias);
    if (aGrad) node.save('b', b);
    if (bGrad) node.save('a', a);
    node.derive(result, (upstream) => {
      launch({ op: OP, place: upstream.place }, (call) => {
        const total = asMatrices(call, upstream.totalView());
        aGrad?.writeView((out, accumulate) => {
          multiplyAndSum(call, out, total, transpose(b), accumulate);
        });
        bGrad?.writeView((out, accumulate) => {
          multiplyAndSum(call, out, transpose(a), total, accumulate);
        });
        biasGrad?.addView(total);
      });
    });
  };
}

/** a [..., M, K] times b [..., K, N], whose leading dims broadcast, plus `bias` [N]. On a GPU it needs cuBLAS. */
export const matmul = defineOp(OP, (operands, a: Tensor, b: Tensor, options?: MatmulOptions): Tensor => {
  const left = operands.tensor('a', a, FLOATS);
  operands.atLeastDims('a', left, 2, '[..., M, K]');
  const right = operands.tensor('b', b, [left.dtype]);
  const shape = resultShape(left.shape, right.shape);
  const chosen = expectOptions(OP, options, OPTIONS);
  const accumulate = expectAccumulate(OP, chosen);
  const bias = chosen.bias === undefined ? undefined : operands.tensor('bias', chosen.bias, FLOATS, shape.slice(-1));
  const given =
    chosen.out === undefined ? undefined : operands.written('out', chosen.out, atLeastAsWide(left.dtype), shape);
  return launch(
    operands,
    (call) => {
      const result = given ?? call.allocate(shape, left.dtype);
      multiply(call, result, left, right, accumulate, bias);
      return resultOf(chosen.out, result);
    },
    operands.tracked && derivative(left, right, bias),
  );
});
