import type { Gradient } from '../../autograd/gradient.js';
import { native } from '../../runtime/addon.js';
import { expectOptions } from '../../runtime/arguments.js';
import { unexpected } from '../../runtime/errors.js';
import { atLeastAsWide, FLOATS } from '../../tensor/dtype.js';
import { tryReshape } from '../../tensor/reshaping.js';
import { contiguousStrides, expectDim, type Shape } from '../../tensor/shape.js';
import { Tensor } from '../../tensor/tensor.js';
import { denseStrides, isPlain, slot, type View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import { type Launch, resultOf } from '../launch.js';
import type { OutOptions } from './formula.js';
import { contribute } from './results.js';

const OPTIONS = ['dim', 'out'];
export const MAX_ROW_LENGTH = 2 ** 31 - 1;

export interface SoftmaxOptions extends OutOptions {
  /**
   * The dim that sums to 1.
   * @defaultValue -1
   */
  dim?: number;
}

/** The kernels see dense arrays with these strides as [outer, length, inner]. */
interface Plan {
  strides: Shape;
  outer: number;
  length: number;
  inner: number;
}

/** A row that is not consecutive in memory gets one thread, so a few long ones are transposed first. */
function planFor({ shape, size }: View, dim: number, dense: Shape): Plan {
  const length = shape[dim];
  const transposes = dense[dim] > MAX_ROW_LENGTH || (dense[dim] > 1 && length > 256 && size / length < 1 << 16);
  const strides = transposes
    ? contiguousStrides(shape.with(dim, 1)).map((stride, own) => (own === dim ? 1 : stride * length))
    : dense;
  return { strides, outer: size / (length * strides[dim]), length, inner: strides[dim] };
}

/** The view as the kernels read it, and its outer stride. Rows with gaps between them need no copy. */
function readRows(call: Launch, view: View, { strides, outer, length, inner }: Plan, dim: number): [View, number] {
  if (dim === view.shape.length - 1 && view.flags === 0 && !isPlain(view)) {
    const rows = tryReshape(view, [outer, length]);
    if (rows?.strides[1] === 1) return [call.input(view, view.strides), rows.strides[0]];
  }
  return [call.input(view, strides), length * inner];
}

function defineSoftmax(op: string, logarithm: boolean) {
  return defineOp(op, (operands, x: Tensor, options?: SoftmaxOptions): Tensor => {
    const input = operands.tensor('x', x, FLOATS);
    operands.atLeastDims('x', input, 1, '[..., length]');
    const { shape } = input;
    const { dim: chosenDim = -1, out } = expectOptions(op, options, OPTIONS);
    const dim = expectDim(op, 'dim', chosenDim, shape.length);
    if (shape[dim] > MAX_ROW_LENGTH) throw unexpected(op, `dim ${dim} of x`, `at most ${MAX_ROW_LENGTH}`, shape[dim]);
    const given = operands.optionalWritten('out', out, atLeastAsWide(input.dtype), shape);
    const layout = dim === shape.length - 1 ? contiguousStrides(shape) : denseStrides(input);
    const plan = planFor(input, dim, layout);
    const { strides, outer, length, inner } = plan;
    return launch(
      operands,
      (call) => {
        const result = given ?? call.allocate(shape, input.dtype, layout);
        if (result.size === 0) return resultOf(out, result);
        const widened = result.dtype === input.dtype ? input : call.copyOf(input, strides, result.dtype);
        const [values, outerStride] = readRows(call, widened, plan, dim);
        const target = call.output(result, { strides, inPlaceOf: values });
        native.softmax(call.stream, outer, length, inner, outerStride, logarithm, slot(values), slot(target));
        return resultOf(out, result);
      },
      (node, result) => {
        const gradient = node.gradientOf(input) as Gradient;
        const output = Tensor.viewOf(op, 'the result', node.save('the result', result));
        node.derive(result, (upstream) => {
          launch({ op, place: gradient.place }, (call) => {
            contribute(call, gradient, strides, (term) => {
              if (term.size === 0) return;
              const [grad, outerStride] = readRows(call, upstream.totalView(), plan, dim);
              const y = call.input(output, strides);
              native.softmaxBackward(
                call.stream,
                outer,
                length,
                inner,
                outerStride,
                logarithm,
                slot(grad),
                slot(y),
                slot(term),
              );
            });
          });
        });
      },
    );
  });
}

/** exp(x) over its sum along `dim`. */
export const softmax = defineSoftmax('softmax', false);
/** The logarithm of `softmax`, which stays finite where that rounds to 0. */
export const logSoftmax = defineSoftmax('logSoftmax', true);
