import type { UpsampleArguments } from '../../../binding/boxes.js';
import { store } from '../../autograd/gradient.js';
import { native } from '../../runtime/addon.js';
import { expectNumber, expectOptions, integersIn } from '../../runtime/arguments.js';
import { unexpected } from '../../runtime/errors.js';
import { expectWithinLimits } from '../../tensor/shape.js';
import { Tensor } from '../../tensor/tensor.js';
import { isLaidOut, slot, type View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import type { Launch } from '../launch.js';
import { expectPair, imageStrides, isChannelsLast, type Pair } from './windows.js';

export interface UpsampleOptions {
  /** The result's height and width, or one number for both. It may also be smaller than the input. */
  size: Pair;
}

// The index rule is worked out in float32.
const EXTENT = integersIn(1, 2 ** 24);

function describe(call: Launch, input: View, output: View, channelsLast: boolean): UpsampleArguments {
  const [images, channels, height, width] = input.shape;
  const [outer, inner] = channelsLast ? [images, channels] : [images * channels, 1];
  return [call.stream, outer, inner, height, output.shape[2], width, output.shape[3], slot(input), slot(output)];
}

/**
 * Resizes [N, C, H, W] images of any dtype. As in PyTorch's 'nearest' mode, row i of the result is row
 * floor(i × H / height) of `x`, and likewise for columns. A channels-last input gives a channels-last result.
 */
export const upsampleNearest2d = defineOp('upsampleNearest2d', (operands, x: Tensor, options: UpsampleOptions) => {
  const { op } = operands;
  const input = operands.tensor('x', x);
  if (input.shape.length !== 4) throw unexpected(op, 'the shape of x', '[N, C, H, W]', input.shape);
  for (const extent of input.shape.slice(2)) expectNumber(op, 'the height and width of x', extent, EXTENT);
  const size = expectPair(op, 'size', expectOptions(op, options, ['size']).size, 1);
  for (const extent of size) expectNumber(op, 'size', extent, EXTENT);
  const shape = expectWithinLimits(op, "the result's shape", [...input.shape.slice(0, 2), ...size]);
  const channelsLast = isChannelsLast(input);
  const [inputStrides, outputStrides] = [imageStrides(input.shape, channelsLast), imageStrides(shape, channelsLast)];

  const backward = (call: Launch, upstream: View, out: View, accumulate: boolean) => {
    const outputGrad = call.input(upstream, outputStrides);
    const inPlace = out.dtype === input.dtype && isLaidOut(out, inputStrides);
    const inputGrad = inPlace ? out : call.allocate(input.shape, input.dtype, inputStrides);
    native.upsampleNearestBackward(...describe(call, inputGrad, outputGrad, channelsLast), inPlace && accumulate);
    if (!inPlace) store(out, inputGrad, accumulate);
  };
  return launch(
    operands,
    (call): Tensor => {
      const source = call.input(input, inputStrides);
      const result = call.allocate(shape, input.dtype, outputStrides);
      native.upsampleNearest(...describe(call, source, result, channelsLast));
      return Tensor.sharing(result);
    },
    (node, result) => {
      const gradient = node.gradientOf(input);
      node.derive(result, (upstream) => {
        const total = upstream.totalView();
        gradient?.writeView((out, accumulate) => {
          launch(operands, (call) => {
            backward(call, total, out, accumulate);
          });
        });
      });
    },
  );
});
