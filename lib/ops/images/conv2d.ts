import { type Gradient, isOverwritable, ParameterGradient, type PendingGradient } from '../../autograd/gradient.js';
import { writeOnSideStream } from '../../autograd/side-stream.js';
import { COUNT, expectChoice, expectNumber, expectOptions } from '../../runtime/arguments.js';
import { invalid, show, unexpected } from '../../runtime/errors.js';
import { addInto, sumInto } from '../../tensor/arithmetic.js';
import { copy } from '../../tensor/copy.js';
import { FLOATS } from '../../tensor/dtype.js';
import { broadcast } from '../../tensor/reshaping.js';
import { sizeOf } from '../../tensor/shape.js';
import { Tensor } from '../../tensor/tensor.js';
import { restride, type View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import { relu, reluBackward } from '../general/index.js';
import type { Launch } from '../launch.js';
import { Convolver } from './convolver.js';
import { expectImage, expectOutputPixels, expectPair, imageStrides, isChannelsLast, type Pair } from './windows.js';

export interface ConvOptions {
  /** The step from one window to the next. @defaultValue 1 */
  stride?: Pair;
  /** Zeros added on each side. @defaultValue 0 */
  padding?: Pair;
  /** The step from one tap of a window to the next. @defaultValue 1 */
  dilation?: Pair;
  /** Splits the channels into so many groups, each convolved apart. @defaultValue 1 */
  groups?: number;
  /** Applied after the bias, in the same kernel. */
  activation?: 'relu';
}

const OP = 'conv2d';
const OPTIONS = ['stride', 'padding', 'dilation', 'groups', 'activation', 'bias'];
// cuDNN's limit.
const MAX_ELEMENTS = 2 ** 31 - 1;
// With more, cuDNN's weight gradient fills the card, and kernels beside it only compete for its cache.
const MOST_IMAGES_FOR_SIDE_STREAM = 32;

/** A table of channels, shaped to broadcast over images. */
const overPixels = (table: View) => restride(table, [table.size, 1, 1], [table.strides[0], 1, 1]);

function forward(
  call: Launch,
  convolver: Convolver,
  x: View,
  weight: View,
  bias: View | undefined,
  rectifies: boolean,
): View {
  const y = convolver.allocate(call, convolver.y);
  const addend = bias && convolver.prepareBias(call, bias);
  if (convolver.run(call, 'forward', x, weight, y, addend, rectifies)) return y;
  convolver.run(call, 'forward', x, weight, y);
  if (addend) addInto(OP, y, y, broadcast(OP, 'bias', addend, y.shape));
  if (rectifies) {
    using out = Tensor.sharing(y);
    relu(out, { out });
  }
  return y;
}

interface Recorded {
  convolver: Convolver;
  /** In the kernels' form, unless that is a stem's. */
  x: View;
  /** In the kernels' form. */
  weight: View;
  /** The result, if it went through the ReLU. */
  rectified: Tensor | undefined;
  gradients: Record<'x' | 'weight' | 'bias', Gradient | undefined>;
}

function writeWeightGradient(call: Launch, { convolver, x }: Recorded, dy: View, gradient: Gradient): void {
  const form = convolver.weight;
  gradient.writeView((out, accumulate) => {
    const direct = !accumulate && convolver.fits(out, form);
    const dw = direct ? out : convolver.allocate(call, form);
    convolver.run(call, 'weightGradient', convolver.isStem ? convolver.prepare(call, x, convolver.x) : x, dw, dy);
    if (direct) return;
    const restored = form.folding ? convolver.restore(call, dw, form, imageStrides(form.given, true)) : dw;
    if (accumulate) addInto(OP, out, out, restored);
    else copy(OP, out, restored);
  });
}

function throughRelu(total: View, rectified: Tensor): View {
  const inPlace = isOverwritable(total);
  const grad = Tensor.sharing(total);
  return Tensor.viewOf(OP, 'the gradient', reluBackward(grad, rectified, { out: inPlace ? grad : undefined }));
}

function backward(call: Launch, recorded: Recorded, upstream: PendingGradient): void {
  const { convolver, rectified, gradients } = recorded;
  const total = rectified ? throughRelu(upstream.totalView(), rectified) : upstream.totalView();
  const dy = convolver.prepare(call, total, convolver.y);

  const own = [gradients.weight, gradients.bias].filter((gradient) => gradient !== undefined);
  const grads = own.flatMap(({ root }) => (root instanceof ParameterGradient ? [root.grad] : []));
  const writeOwn = () => {
    launch({ op: OP, place: call.place }, (aside) => {
      if (gradients.weight) writeWeightGradient(aside, recorded, dy, gradients.weight);
      gradients.bias?.writeView((out, accumulate) => {
        sumInto(OP, overPixels(out), total, accumulate);
      });
    });
  };
  // x is saved only for the weight's gradient.
  const inputs = gradients.weight ? [recorded.x, dy, total] : [total];
  const leavesRoom = dy.shape[0] <= MOST_IMAGES_FOR_SIDE_STREAM;
  if (leavesRoom && own.length > 0 && grads.length === own.length) writeOnSideStream(grads, inputs, writeOwn);
  else writeOwn();

  if (!gradients.x) return;
  const dx = convolver.allocate(call, convolver.x);
  convolver.run(call, 'inputGradient', dx, recorded.weight, dy);
  gradients.x.addView(
    convolver.x.folding ? convolver.restore(call, dx, convolver.x, imageStrides(convolver.x.given, true)) : dx,
  );
}

/**
 * Cross-correlates x, [N, C, H, W], with `weight`, [K, C / groups, rows, columns], and adds `bias`, [K]. The result
 * keeps x's layout; channels-last is the fast one. On a GPU it uses cuDNN.
 */
export const conv2d = defineOp(
  OP,
  (operands, x: Tensor, weight: Tensor, options?: ConvOptions & { bias?: Tensor }): Tensor => {
    const input = expectImage(operands, 'x', x);
    const filter = expectImage(operands, 'weight', weight, '[K, C / groups, rows, columns]');
    if (filter.dtype !== input.dtype)
      throw unexpected(OP, 'the dtype of weight', `${input.dtype}, like x`, filter.dtype);
    const chosen = expectOptions(OP, options, OPTIONS);
    const groups = expectNumber(OP, 'groups', chosen.groups, COUNT, 1);
    const [outputs, inputsPerGroup] = filter.shape;
    if (filter.size === 0 || outputs % groups !== 0 || inputsPerGroup * groups !== input.shape[1]) {
      const wanted = groups === 1 ? `[K, ${input.shape[1]}` : `[a multiple of ${groups}, ${input.shape[1]} / ${groups}`;
      throw unexpected(
        OP,
        'the shape of weight',
        `${wanted}, rows, columns] and not empty, for x of shape ${show(input.shape)}`,
        filter.shape,
      );
    }
    const bias = operands.optional('bias', chosen.bias, FLOATS, [outputs]);
    expectChoice(OP, 'activation', chosen.activation, ['relu'], 'relu');
    const rectifies = chosen.activation !== undefined;
    const windows = {
      size: filter.shape.slice(2),
      stride: expectPair(OP, 'stride', chosen.stride, 1, 1),
      padding: expectPair(OP, 'padding', chosen.padding, 0, 0),
      dilation: expectPair(OP, 'dilation', chosen.dilation, 1, 1),
    };
    const shape = [input.shape[0], outputs, ...expectOutputPixels(OP, input.shape, windows)];
    const strides = imageStrides(shape, isChannelsLast(input));
    const convolver = new Convolver(input, filter.shape, shape, windows, groups, !operands.tracked);
    const tooLarge = [convolver.x, convolver.weight, convolver.y].find(
      (form) => Math.max(sizeOf(form.shape), sizeOf(form.given)) > MAX_ELEMENTS,
    );
    if (tooLarge)
      throw invalid(
        OP,
        `expected each tensor to have fewer than 2^31 elements, padded channels included, got shape ${show(tooLarge.given)}; split the batch`,
      );

    let prepared: Record<'x' | 'weight', View> | undefined;
    return launch(
      operands,
      (call) => {
        if (input.size === 0) return Tensor.sharing(call.allocate(shape, input.dtype, strides));
        prepared = {
          x: convolver.prepare(call, input, convolver.x),
          weight: convolver.prepare(call, filter, convolver.weight),
        };
        const y = forward(call, convolver, prepared.x, prepared.weight, bias, rectifies);
        return Tensor.sharing(convolver.restore(call, y, convolver.y, strides));
      },
      (node, result) => {
        const gradients = { x: node.gradientOf(input), weight: node.gradientOf(filter), bias: node.gradientOf(bias) };
        if (!prepared) {
          node.derive(result, () => undefined);
          return;
        }
        // A stem's input is alive anyway, and folding it again is cheap.
        const kept = convolver.isStem ? input : prepared.x;
        if (gradients.weight) node.save('x', kept);
        if (gradients.x) node.save('weight', prepared.weight);
        const recorded = {
          convolver,
          x: kept,
          weight: prepared.weight,
          gradients,
          rectified: rectifies ? node.save('the result', result) : undefined,
        };
        node.derive(result, (upstream) => {
          launch(operands, (call) => {
            backward(call, recorded, upstream);
          });
        });
      },
    );
  },
);
