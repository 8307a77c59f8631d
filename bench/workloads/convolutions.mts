// The convolutions of a training step by themselves, without their biases and activations.
import * as ws from 'warpstep';
import { Conv2d } from 'warpstep/nn';
import { CHANNELS_LAST, createTensor } from './arguments.mjs';
import { asActivation, lossWithGradient, upstreamFor } from './tape.mjs';

/** Runs `forward`, and describes each call that it made of a Conv2d. */
function traceConvolutions(forward: () => unknown) {
  const calls: { weight: ws.Parameter; shape: number[]; stride: number; padding: number }[] = [];
  // eslint-disable-next-line @typescript-eslint/unbound-method -- It is put back, and called on a layer.
  const original = Conv2d.prototype.forward;
  const spy = function (this: Conv2d, x: ws.Tensor) {
    const output = original.call(this, x);
    // The models pad by half the filter, so only the stride changes an image's size.
    const [stride, padding] = [Math.ceil(x.shape[2] / output.shape[2]), this.weight.value.shape[2] >> 1];
    calls.push({ weight: this.weight, shape: [...x.shape], stride, padding });
    return output;
  };
  Object.defineProperty(Conv2d.prototype, 'forward', { value: spy });
  try {
    ws.scope(() => void forward());
  } finally {
    Object.defineProperty(Conv2d.prototype, 'forward', { value: original });
  }
  return calls;
}

/** Runs each convolution of `forward` with its weight's gradient, and its input's unless that is the images. */
export function convolutionsOf(forward: () => unknown, images: ws.Tensor): () => void {
  const passes = traceConvolutions(forward).map(({ weight, shape, stride, padding }, i) => {
    const x = createTensor({ shape, dtype: images.dtype, order: CHANNELS_LAST }, i);
    const convolve = (input: ws.Tensor) => ws.conv2d(input, weight.value, { stride, padding });
    const upstream = ws.scope(() => upstreamFor(convolve(x)));
    const variable = x.shape[1] === images.shape[1] ? undefined : ws.parameter(x);
    return () =>
      ws.gradients([weight], () => lossWithGradient(convolve(variable ? asActivation(variable, weight) : x), upstream));
  });
  return () => {
    for (const pass of passes) pass().dispose();
  };
}
