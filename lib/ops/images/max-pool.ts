import { native } from '../../runtime/addon.js';
import { expectOptions } from '../../runtime/arguments.js';
import { show, unexpected } from '../../runtime/errors.js';
import { Tensor } from '../../tensor/tensor.js';
import { optionalSlot, slot, type View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import type { Launch } from '../launch.js';
import {
  expectImage,
  expectOutputPixels,
  expectPair,
  imageStrides,
  isChannelsLast,
  type Pair,
  windowArguments,
} from './windows.js';

export interface PoolOptions {
  /** The window's height and width. */
  size: Pair;
  /** The step from one window to the next. @defaultValue `size` */
  stride?: Pair;
  /** Added on each side, where it never wins. At most half of `size`. @defaultValue 0 */
  padding?: Pair;
}

const OPTIONS = ['size', 'stride', 'padding'];
const MAX_TAPS = 2 ** 31 - 1;

/** The largest value in each window of x, which is [N, C, H, W]. The result keeps x's layout, and NaN wins. */
export const maxPool2d = defineOp('maxPool2d', (operands, x: Tensor, options: PoolOptions): Tensor => {
  const { op } = operands;
  const input = expectImage(operands, 'x', x);
  const chosen = expectOptions(op, options, OPTIONS);
  const size = expectPair(op, 'size', chosen.size, 1);
  const stride = expectPair(op, 'stride', chosen.stride, 1, chosen.size);
  const padding = expectPair(op, 'padding', chosen.padding, 0, 0);
  if (padding.some((extent, dim) => 2 * extent > size[dim]))
    throw unexpected(op, 'padding', `at most half of size ${show(size)}`, chosen.padding);
  const taps = size[0] * size[1];
  if (taps > MAX_TAPS) throw unexpected(op, 'size', 'of fewer than 2^31 pixels', chosen.size);
  const windows = { size, stride, padding, dilation: [1, 1] };
  const [batch, channels] = input.shape;
  const shape = [batch, channels, ...expectOutputPixels(op, input.shape, windows)];
  const channelsLast = isChannelsLast(input) && channels > 0;
  const [inStrides, outStrides] = [input.shape, shape].map((each) => imageStrides(each, channelsLast));

  let winners: View | undefined;
  const pool = (call: Launch, backward: boolean, whole: View, pooled: View) => {
    native.maxPool(
      call.stream,
      channelsLast ? batch : batch * channels,
      channelsLast ? channels : 1,
      ...windowArguments(input.shape, windows, 0),
      ...windowArguments(input.shape, windows, 1),
      backward,
      slot(whole),
      slot(pooled),
      optionalSlot(winners),
    );
  };
  return launch(
    operands,
    (call) => {
      const output = call.allocate(shape, input.dtype, outStrides);
      if (operands.needsGradient(input)) winners = call.allocate(shape, taps <= 256 ? 'uint8' : 'int32', outStrides);
      pool(call, false, call.input(input, inStrides), output);
      return Tensor.sharing(output);
    },
    (node, result) => {
      const gradient = node.gradientOf(input);
      node.save('the winners', winners as View);
      node.derive(result, (upstream) => {
        launch(operands, (call) => {
          const dx = call.allocate(input.shape, input.dtype, inStrides);
          pool(call, true, dx, call.input(upstream.totalView(), outStrides));
          gradient?.addView(dx);
        });
      });
    },
  );
});
