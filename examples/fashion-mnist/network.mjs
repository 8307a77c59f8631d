// 784-512-256-10, with batch norm and ReLU after each hidden layer. warpstep has no autograd: backward is written out.
import * as ws from 'warpstep';

/** @type {(value: ws.Tensor) => ws.Parameter} */
const parameter = (value) => ({ value, grad: ws.zeros(value.shape, { dtype: value.dtype, device: value.device }) });

export class Network {
  /** @param {{ dtype: ws.DType, device?: ws.Device }} options */
  constructor({ dtype, device }) {
    const widths = [784, 512, 256, 10];
    this.weights = [0, 1, 2].map((i) =>
      parameter(ws.randn([widths[i], widths[i + 1]], { dtype, device, seed: i, std: (3 * widths[i]) ** -0.5 })),
    );
    this.norms = [1, 2].map((i) => new ws.SyncBatchNorm(widths[i], { activation: 'relu', device }));
    this.bias = parameter(ws.zeros([widths[3]], { dtype, device }));
  }

  parameters() {
    return [...this.weights, this.bias, ...this.norms.flatMap((norm) => norm.parameters())];
  }

  /** @param {ws.Tensor} images */
  forward(images) {
    const inputs = [images];
    const saved = this.norms.map((norm, i) => {
      const { output, saved } = norm.forward(ws.matmul(inputs[i], this.weights[i].value));
      inputs.push(output);
      return saved;
    });
    return { logits: ws.matmul(inputs[2], this.weights[2].value, { bias: this.bias.value }), inputs, saved };
  }

  /**
   * Fills every parameter's `grad`.
   * @param {ws.Tensor} grad of the logits
   * @param {ReturnType<Network['forward']>} pass
   */
  backward(grad, { inputs, saved }) {
    ws.sum(grad, { dim: 0, out: this.bias.grad });
    for (let i = 2; i >= 0; i--) {
      ws.matmul(inputs[i].transpose(), grad, { out: this.weights[i].grad });
      if (i > 0) grad = this.norms[i - 1].backward(ws.matmul(grad, this.weights[i].value.transpose()), saved[i - 1]);
    }
  }

  /**
   * One training step. Returns the loss.
   * @param {ws.FusedAdam} optimizer
   * @param {ws.Tensor} images
   * @param {ws.Tensor} labels
   * @param {number} [normalizer] what the summed loss is divided by, if not the number of images
   */
  train(optimizer, images, labels, normalizer) {
    return ws.scope(() => {
      const pass = this.forward(images);
      const { loss, grad } = ws.softmaxFocalLossWithGrad(pass.logits, labels, {
        gradOutput: optimizer.lossScale,
        normalizer,
      });
      this.backward(grad, pass);
      optimizer.step();
      return loss;
    });
  }

  /** @param {ws.Tensor} images */
  predict(images) {
    for (const norm of this.norms) norm.training = false;
    const classes = ws.scope(() => ws.argmax(this.forward(images).logits));
    for (const norm of this.norms) norm.training = true;
    return classes;
  }
}
