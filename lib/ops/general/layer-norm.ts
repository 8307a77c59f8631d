import type { Node } from '../../autograd/node.js';
import { native } from '../../runtime/addon.js';
import { expectNumber, expectOptions, NON_NEGATIVE } from '../../runtime/arguments.js';
import { unexpected } from '../../runtime/errors.js';
import { fill, withTemporary } from '../../tensor/copy.js';
import { atLeastAsWide, type DType, FLOATS, wideOf } from '../../tensor/dtype.js';
import { contiguousStrides } from '../../tensor/shape.js';
import type { Tensor } from '../../tensor/tensor.js';
import { optionalSlot, segment, slot, type View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import { type Launch, resultOf } from '../launch.js';
import type { OutOptions } from './formula.js';
import { contribute } from './results.js';
import { MAX_ROW_LENGTH } from './softmax.js';

const OP = 'layerNorm';
const OPTIONS = ['weight', 'bias', 'eps', 'out'];

export interface LayerNormOptions extends OutOptions {
  /** Multiplies each column. It may have any float dtype, such as float32 beside a 16-bit x. */
  weight?: Tensor;
  /** Is added to each column. It may have any float dtype. */
  bias?: Tensor;
  /**
   * Is added to the variance.
   * @defaultValue 1e-5
   */
  eps?: number;
}

interface Problem {
  x: View;
  weight: View | undefined;
  bias: View | undefined;
  rows: number;
  length: number;
}

/** The kernels read a weight or bias of x's dtype, or of the wide one. */
function readColumns(call: Launch, view: View | undefined, dtype: DType): View | undefined {
  const wide = wideOf(dtype);
  return view && view.dtype !== dtype && view.dtype !== wide ? call.copyOf(view, undefined, wide) : call.input(view);
}

function derive(node: Node, result: Tensor, { x, weight, bias, rows, length }: Problem, statistics: View): void {
  const [gradInput, gradWeight, gradBias] = [x, weight, bias].map((view) => node.gradientOf(view));
  node.save('x', x);
  node.save('the statistics', statistics);
  if (weight) node.save('weight', weight);
  node.derive(result, (upstream) => {
    launch({ op: OP, place: x.storage.place }, (call) => {
      const [values, grad] = [call.input(x), call.input(upstream.totalView())];
      const weights = readColumns(call, weight, x.dtype);
      const sums = (gradWeight ?? gradBias) && call.allocate([2, length], statistics.dtype);
      if (sums && rows === 0) fill(OP, sums, 0);
      const produce = (term: View) => {
        native.layerNormBackward(
          call.stream,
          rows,
          length,
          slot(values),
          slot(grad),
          optionalSlot(weights),
          slot(statistics),
          slot(term),
          optionalSlot(sums),
        );
      };
      if (gradInput) contribute(call, gradInput, contiguousStrides(x.shape), produce);
      else produce(call.allocate(x.shape, x.dtype));
      if (!sums) return;
      gradWeight?.addView(segment(sums, 0, [length]));
      gradBias?.addView(segment(sums, length, [length]));
    });
  });
}

/** (x − mean) / √(variance + eps) × weight + bias, with the mean and the biased variance of the last dim. */
export const layerNorm = defineOp(OP, (operands, x: Tensor, options?: LayerNormOptions): Tensor => {
  const input = operands.tensor('x', x, FLOATS);
  operands.atLeastDims('x', input, 1, '[..., width]');
  const length = input.shape[input.shape.length - 1];
  if (length > MAX_ROW_LENGTH) throw unexpected(OP, 'the last dim of x', `at most ${MAX_ROW_LENGTH}`, length);
  const rows = length === 0 ? 0 : input.size / length;
  const chosen = expectOptions(OP, options, OPTIONS);
  const weight = operands.optional('weight', chosen.weight, FLOATS, [length]);
  const bias = operands.optional('bias', chosen.bias, FLOATS, [length]);
  const eps = expectNumber(OP, 'eps', chosen.eps, NON_NEGATIVE, 1e-5);
  const given = operands.optionalWritten('out', chosen.out, atLeastAsWide(input.dtype), input.shape);

  const forward = (call: Launch, statistics?: View) => {
    const result = given ?? call.allocate(input.shape, input.dtype);
    const { dtype } = result;
    const values = dtype === input.dtype ? call.input(input) : call.copyOf(input, undefined, dtype);
    const [weights, biases] = [readColumns(call, weight, dtype), readColumns(call, bias, dtype)];
    const target = call.output(result, { inPlaceOf: values });
    native.layerNorm(
      call.stream,
      rows,
      length,
      eps,
      slot(values),
      optionalSlot(weights),
      optionalSlot(biases),
      slot(target),
      optionalSlot(statistics),
    );
    return resultOf(chosen.out, result);
  };
  if (!operands.tracked) return launch(operands, forward);
  return withTemporary(OP, operands.place, [rows, 2], wideOf(input.dtype), (statistics) =>
    launch(
      operands,
      (call) => forward(call, statistics),
      (node, result) => {
        derive(node, result, { x: input, weight, bias, rows, length }, statistics);
      },
    ),
  );
});
