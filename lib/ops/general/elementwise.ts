import { native } from '../../runtime/addon.js';
import { ANY_NUMBER, expectOptions, INTEGER } from '../../runtime/arguments.js';
import { codesOf } from '../../runtime/enums.js';
import { show, unexpected } from '../../runtime/errors.js';
import { atLeastAsWide, FLOATS, INTEGERS, NUMBERS } from '../../tensor/dtype.js';
import { coincide, overlaps } from '../../tensor/overlap.js';
import { broadcast } from '../../tensor/reshaping.js';
import { broadcastShapes, expectWithinLimits, sameShape } from '../../tensor/shape.js';
import { type Scalar, Tensor } from '../../tensor/tensor.js';
import { denseStrides, optionalSlot, scalarSlot, slot, type View } from '../../tensor/view.js';
import { defineOp, type Derivative, launch } from '../gateway.js';
import { resultOf } from '../launch.js';
import type { Operands } from '../operands.js';

const KINDS = codesOf('Arithmetic', ['add', 'mul', 'relu', 'reluBackward']);
const OUT = ['out'];

interface Out {
  /** Where the result goes. It may be an input, or of a wider dtype. */
  out?: Tensor;
}

/** `b` broadcasts against `a` if it has its dtype; otherwise it is a scalar. */
function run(
  operands: Operands,
  a: View,
  b: View | number,
  options: Out | undefined,
  derivative?: Derivative<Tensor>,
): Tensor {
  const { op } = operands;
  const { out } = expectOptions(op, options, OUT);
  const paired = typeof b !== 'number' && b.dtype === a.dtype;
  const shape = typeof b === 'number' ? a.shape : broadcastShapes(a.shape, b.shape);
  if (!shape) throw unexpected(op, 'the shape of b', `one that broadcasts with ${show(a.shape)}`, (b as View).shape);
  const keepsShape = sameShape(shape, a.shape);
  if (!keepsShape) expectWithinLimits(op, 'the broadcast shape', shape);
  const given = out === undefined ? undefined : operands.written('out', out, atLeastAsWide(a.dtype), shape);
  return launch(
    operands,
    (call) => {
      const result = given ?? call.allocate(shape, a.dtype, keepsShape ? denseStrides(a) : undefined);
      const target = result.flags === 0 ? result : call.output(result);
      // The kernel takes any strides, so only a lazy sign or a partial overlap needs a copy.
      const source = (view: View) =>
        view.flags !== 0 || (overlaps(target, view) && !coincide(target, view)) ? call.copyOf(view) : view;
      const left = broadcast(op, 'a', source(a), shape);
      const right = paired ? broadcast(op, 'b', source(b), shape) : undefined;
      const scalar = typeof b === 'number' ? b : paired ? 0 : source(b);
      if (target.size > 0)
        native.elementwise(
          call.stream,
          KINDS[op as keyof typeof KINDS],
          slot(target),
          slot(left),
          optionalSlot(right),
          scalarSlot(scalar),
        );
      return resultOf(out, result);
    },
    derivative,
  );
}

function expectPair(operands: Operands, a: Tensor, b: Scalar): [View, View | number] {
  const left = operands.tensor('a', a, NUMBERS);
  const floating = FLOATS.includes(left.dtype);
  const right =
    b instanceof Tensor
      ? operands.tensor(
          'b',
          b,
          Tensor.viewOf(operands.op, 'b', b).size !== 1 ? [left.dtype] : floating ? NUMBERS : INTEGERS,
        )
      : operands.scalar('b', b, floating ? ANY_NUMBER : INTEGER);
  return [left, right];
}

/** a + b, broadcast. Floats or integers (which wrap); a one-element `b` may have another dtype. */
export const add = defineOp('add', (operands, a: Tensor, b: Scalar, options?: Out): Tensor => {
  const pair = expectPair(operands, a, b);
  return run(operands, ...pair, options, (node, result) => {
    const terms = pair.map((term) => node.gradientOf(term));
    node.derive(result, (upstream) => {
      for (const term of terms) term?.pass(upstream);
    });
  });
});

/** a × b, broadcast. Floats or integers (which wrap); a one-element `b` may have another dtype. */
export const mul = defineOp('mul', (operands, a: Tensor, b: Scalar, options?: Out): Tensor => {
  const [left, right] = expectPair(operands, a, b);
  return run(operands, left, right, options, (node, result) => {
    const [leftGrad, rightGrad] = [node.gradientOf(left), node.gradientOf(right)];
    const byRight = leftGrad && (typeof right === 'number' ? right : node.save('b', right));
    const byLeft = rightGrad && node.save('a', left);
    node.derive(result, (upstream) => {
      if (byRight !== undefined) leftGrad?.add(mul(upstream.total(), byRight));
      if (byLeft) rightGrad.add(mul(upstream.total(), byLeft));
    });
  });
});

/** max(x, 0); NaN stays NaN. */
export const relu = defineOp('relu', (operands, x: Tensor, options?: Out): Tensor => {
  const input = operands.tensor('x', x, FLOATS);
  return run(operands, input, 0, options, (node, result) => {
    const [gradient, output] = [node.gradientOf(input), node.save('the result', result)];
    node.derive(result, (upstream) => gradient?.add(reluBackward(upstream.total(), output)));
  });
});

/** `gradOutput` where relu's `output` was positive, and 0 elsewhere. */
export const reluBackward = defineOp(
  'reluBackward',
  (operands, gradOutput: Tensor, output: Tensor, options?: Out): Tensor => {
    const gradient = operands.tensor('gradOutput', gradOutput, FLOATS);
    return run(operands, gradient, operands.tensor('output', output, [gradient.dtype], gradient.shape), options);
  },
);
