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
import { launch, resultOf } from '../launch.js';
import { Operands } from '../operands.js';

const KINDS = codesOf('Arithmetic', ['add', 'mul', 'relu', 'reluBackward']);
/** @internal */
export const ADD = KINDS.add;
const OUT = ['out'];

interface Out {
  /** Where the result goes. It may be an input, or of a wider dtype. */
  out?: Tensor;
}

/** `b` broadcasts against `a` if it has its dtype; otherwise it is a scalar. */
function run(operands: Operands, a: View, b: View | number, options: Out | undefined): Tensor {
  const { op } = operands;
  const { out } = expectOptions(op, options, OUT);
  const paired = typeof b !== 'number' && b.dtype === a.dtype;
  const shape = typeof b === 'number' ? a.shape : broadcastShapes(a.shape, b.shape);
  if (!shape) throw unexpected(op, 'the shape of b', `one that broadcasts with ${show(a.shape)}`, (b as View).shape);
  const keepsShape = sameShape(shape, a.shape);
  if (!keepsShape) expectWithinLimits(op, 'the broadcast shape', shape);
  const given = out === undefined ? undefined : operands.written('out', out, atLeastAsWide(a.dtype), shape);
  return launch(operands, (call) => {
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
  });
}

function arithmetic(op: string, a: Tensor, b: Scalar, options: Out | undefined): Tensor {
  const operands = new Operands(op);
  const left = operands.tensor('a', a, NUMBERS);
  const floating = FLOATS.includes(left.dtype);
  const right =
    b instanceof Tensor
      ? operands.tensor('b', b, Tensor.viewOf(op, 'b', b).size !== 1 ? [left.dtype] : floating ? NUMBERS : INTEGERS)
      : operands.scalar('b', b, floating ? ANY_NUMBER : INTEGER);
  return run(operands, left, right, options);
}

/** a + b, broadcast. Floats or integers (which wrap); a one-element `b` may have another dtype. */
export function add(a: Tensor, b: Scalar, options?: Out): Tensor {
  return arithmetic('add', a, b, options);
}

/** a × b, broadcast. Floats or integers (which wrap); a one-element `b` may have another dtype. */
export function mul(a: Tensor, b: Scalar, options?: Out): Tensor {
  return arithmetic('mul', a, b, options);
}

/** max(x, 0); NaN stays NaN. */
export function relu(x: Tensor, options?: Out): Tensor {
  const operands = new Operands('relu');
  return run(operands, operands.tensor('x', x, FLOATS), 0, options);
}

/** `gradOutput` where relu's `output` was positive, and 0 elsewhere. */
export function reluBackward(gradOutput: Tensor, output: Tensor, options?: Out): Tensor {
  const operands = new Operands('reluBackward');
  const gradient = operands.tensor('gradOutput', gradOutput, FLOATS);
  return run(operands, gradient, operands.tensor('output', output, [gradient.dtype], gradient.shape), options);
}
