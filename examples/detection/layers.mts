// The layers that the models are made of, placed and initialised as torchvision does it.
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';

export interface Placement {
  /** Of activations and weights. Batch norm's own state is float32, or float64 for float64. */
  dtype?: ws.DType;
  device?: ws.Device;
  /** The ranks that batch norm joins, or null for this one alone. */
  group?: ws.ProcessGroup | null;
}

interface Options {
  stride?: number;
  activation?: 'relu';
  /** What the bias starts at. Without it there is none. */
  bias?: number;
}

/** Makes one model's layers. Its draws are seeded, so the model starts the same on every rank and in every run. */
export class Layers {
  #seed = 0;

  constructor(readonly placement: Placement) {}

  /** A convolution that batch norm follows: He's normal initialisation, by fan-out. */
  backboneConv(inputs: number, outputs: number, size: number, stride = 1): nn.Conv2d {
    const std = Math.sqrt(2 / (outputs * size ** 2));
    return this.#conv(inputs, outputs, size, { stride }, (shape, from) => ws.randn(shape, { ...from, std }));
  }

  /** Uniform weights that keep the variance of the input. */
  pyramidConv(inputs: number, outputs: number, size: number, stride = 1): nn.Conv2d {
    const bound = Math.sqrt(3 / (inputs * size ** 2));
    return this.#conv(inputs, outputs, size, { stride, bias: 0 }, (shape, from) =>
      ws.add(ws.mul(ws.rand(shape, from), 2 * bound), -bound),
    );
  }

  headConv(inputs: number, outputs: number, options: Options): nn.Conv2d {
    return this.#conv(inputs, outputs, 3, options, (shape, from) => ws.randn(shape, { ...from, std: 0.01 }));
  }

  norm(channels: number, activation?: 'relu'): nn.BatchNorm {
    const { dtype, device, group } = this.placement;
    return new nn.BatchNorm(channels, { activation, dtype: dtype === 'float64' ? dtype : 'float32', device, group });
  }

  #conv(
    inputs: number,
    outputs: number,
    size: number,
    { bias, ...options }: Options,
    draw: (shape: ws.Shape, from: { seed: number; device?: ws.Device }) => ws.Tensor,
  ): nn.Conv2d {
    const { dtype, device } = this.placement;
    const padding = (size - 1) / 2;
    const conv = new nn.Conv2d(inputs, outputs, size, { ...options, padding, bias: bias !== undefined, dtype, device });
    const weight = conv.weight.value;
    ws.scope(() => weight.copyFrom(draw(weight.shape, { seed: this.#seed++, device })));
    if (bias !== undefined) conv.bias?.value.fill(bias);
    return conv;
  }
}
