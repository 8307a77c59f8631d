// Runs a convolution's three passes in the layout and with the channel counts that the device is fast at.
import { native } from '../../runtime/addon.js';
import { CPU } from '../../runtime/device.js';
import { codesOf } from '../../runtime/enums.js';
import { BYTES, type DType } from '../../tensor/dtype.js';
import { roundUp, sameShape, type Shape, sizeOf } from '../../tensor/shape.js';
import { isLaidOut, optionalSlot, restride, slot, type View } from '../../tensor/view.js';
import type { Launch } from '../launch.js';
import { PIXELS_AS_ONE, widenedColumns, widenImage, WideWeight } from './widening.js';
import { imageStrides, isChannelsLast, windowArguments, type Windows } from './windows.js';

const PASSES = codesOf('ConvolutionPass', ['forward', 'inputGradient', 'weightGradient']);
// Tensor cores read 16-bit channels eight at a time.
const CHANNEL_MULTIPLE = 8;
const CHANNELS_OF_A_COLOUR = 4;
const FEW_PRODUCTS = 2 ** 22;
const FEW_WEIGHTS = 2 ** 16;

/** How the kernels see one of the tensors. */
export interface Form {
  /** As the user sees it. */
  given: Shape;
  shape: Shape;
  strides: Shape;
  /** Set if it is padded with zeros, or has blocks of pixels folded into its channels. */
  folding?: { block: number; top: number; left: number };
}

const isAligned = ({ offset, dtype, storage }: View) => (offset * BYTES[dtype]) % 16 === 0 && !storage.foreign;

export class Convolver {
  readonly x: Form;
  readonly weight: Form;
  readonly y: Form;
  readonly isStem: boolean;
  readonly #dtype: DType;
  readonly #windows: Windows;
  readonly #groups: number;
  readonly #channelsLast: boolean;
  readonly #widens: boolean;
  readonly #asOneRow: boolean;

  constructor(x: View, weight: Shape, y: Shape, windows: Windows, groups: number, forwardOnly: boolean) {
    const onCpu = x.storage.place === CPU;
    // Copies into the tensor cores' form would take longer to launch than a tiny convolution takes without them.
    const isTiny = !onCpu && (sizeOf(y) * sizeOf(weight)) / y[1] < FEW_PRODUCTS;
    // cuDNN's gradients in NCHW can sum in 16 bits, and do not say so.
    const staysAsGiven = isTiny && forwardOnly;
    const narrow = BYTES[x.dtype] === 2 && !staysAsGiven;
    this.#dtype = x.dtype;
    this.#groups = groups;
    // cuDNN has float64 only in NCHW, and transposes 16-bit NCHW itself, for each pass.
    this.#channelsLast = onCpu || narrow || (x.dtype !== 'float64' && isChannelsLast(x));

    const [batch, inputs, height, width] = x.shape;
    const pads = narrow && groups === 1;
    const { size, stride, padding, dilation } = windows;
    // A network's stem, of stride 2 over 3 channels, is far faster with stride 1 over blocks of 2 × 2 pixels.
    const folds =
      pads && !isTiny && inputs <= CHANNELS_OF_A_COLOUR && sameShape(stride, [2, 2]) && sameShape(dilation, [1, 1]);
    this.isStem = folds;
    const channels = folds ? 4 * CHANNELS_OF_A_COLOUR : pads ? roundUp(inputs, CHANNEL_MULTIPLE) : inputs;
    const outputs = pads ? roundUp(y[1], CHANNEL_MULTIPLE) : y[1];
    const taps = folds ? size.map((extent) => Math.ceil(extent / 2)) : size;
    this.#windows = folds ? { size: taps, stride: [1, 1], padding: [0, 0], dilation } : windows;

    this.#widens = folds && y[3] % PIXELS_AS_ONE === 0;
    // A 1 × 1 window is blind to where rows end. With few channels, cuDNN is faster without those ends.
    const isPointwise = sameShape(size, [1, 1]) && sameShape(stride, [1, 1]) && sameShape(padding, [0, 0]);
    this.#asOneRow = pads && isPointwise && channels * outputs <= FEW_WEIGHTS;
    const overhang = (this.#widens ? widenedColumns(taps[1]) - 1 : 0) * PIXELS_AS_ONE;

    const form = (given: Shape, shape: Shape, block: number, top = 0, left = 0): Form => ({
      given,
      shape,
      strides: imageStrides(shape, this.#channelsLast),
      folding: sameShape(given, shape) ? undefined : { block, top, left },
    });
    this.x = folds
      ? form(
          x.shape,
          [batch, channels, y[2] + taps[0] - 1, y[3] + Math.max(overhang, taps[1] - 1)],
          2,
          padding[0],
          padding[1],
        )
      : form(x.shape, [batch, channels, height, width], 1);
    this.weight = form(weight, [outputs, channels / groups, taps[0], taps[1]], folds ? 2 : 1);
    this.y = form(y, y.with(1, outputs), 1);
  }

  allocate(call: Launch, { shape, strides }: Form): View {
    return call.allocate(shape, this.#dtype, strides);
  }

  /** Whether the kernels can use the view as it is. */
  fits(view: View, form: Form): boolean {
    return !form.folding && view.dtype === this.#dtype && isLaidOut(view, form.strides) && isAligned(view);
  }

  /** The view in the kernels' form, copied only if need be. */
  prepare(call: Launch, view: View, form: Form): View {
    if (this.fits(view, form)) return view;
    if (!form.folding) return call.copyOf(view, form.strides, this.#dtype);
    const folded = this.allocate(call, form);
    fold(
      call,
      false,
      view.dtype === this.#dtype ? view : call.copyOf(view, undefined, this.#dtype),
      folded,
      form.folding,
    );
    return folded;
  }

  prepareBias(call: Launch, bias: View): View {
    const given = [1, bias.size, 1, 1];
    const shape = given.with(1, this.y.shape[1]);
    const form = { given, shape, strides: imageStrides(shape, true), folding: this.y.folding };
    return this.prepare(call, restride(bias, given, [0, bias.strides[0], 0, 0]), form);
  }

  /** A result in the kernels' form, with the shape that the user sees and with `strides`. */
  restore(call: Launch, view: View, form: Form, strides: Shape): View {
    if (!form.folding)
      return isLaidOut(view, strides) ? restride(view, view.shape, strides) : call.copyOf(view, strides);
    if (form.folding.block === 1) return call.copyOf(restride(view, form.given, view.strides), strides);
    const image = call.allocate(form.given, this.#dtype, strides);
    fold(call, true, image, view, form.folding);
    return image;
  }

  /** Writes one of three views in the kernels' form. False, with nothing queued, if the bias and ReLU cannot be fused. */
  run(call: Launch, pass: keyof typeof PASSES, x: View, weight: View, y: View, bias?: View, relu = false): boolean {
    if (!this.#widens) return this.#convolve(call, pass, this.#windows, x, weight, y, bias, relu);
    const wide = new WideWeight(call, weight);
    if (pass !== 'weightGradient') wide.spread();
    const windows = { ...this.#windows, size: wide.view.shape.slice(2) };
    const biases = bias && call.copyOf(restride(bias, [PIXELS_AS_ONE, bias.size], [0, 1]));
    const ran = this.#convolve(call, pass, windows, widenImage(x), wide.view, widenImage(y), biases, relu);
    if (pass === 'weightGradient') wide.gather();
    return ran;
  }

  #convolve(
    call: Launch,
    pass: keyof typeof PASSES,
    windows: Windows,
    x: View,
    weight: View,
    y: View,
    bias: View | undefined,
    relu: boolean,
  ): boolean {
    const shape = this.#asOneRow ? [1, x.shape[1], 1, x.size / x.shape[1]] : x.shape;
    return native.convolve(
      call.stream,
      shape[0],
      shape[1],
      y.shape[1],
      this.#groups,
      ...windowArguments(shape, windows, 0),
      ...windowArguments(shape, windows, 1),
      this.#channelsLast,
      PASSES[pass],
      slot(x),
      slot(weight),
      slot(y),
      optionalSlot(bias),
      relu,
    );
  }
}

function fold(
  call: Launch,
  inverse: boolean,
  image: View,
  folded: View,
  { block, top, left }: NonNullable<Form['folding']>,
): void {
  const [batch, channels, height, width] = folded.shape;
  native.fold(
    call.stream,
    inverse,
    slot(image),
    batch,
    height,
    width,
    block,
    channels / block ** 2,
    top,
    left,
    slot(folded),
  );
}
