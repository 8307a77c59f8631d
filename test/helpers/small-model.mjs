// A small mixed-precision classifier that uses every stateful part of the library.
import * as ws from 'warpstep';
import { bitsOf } from './kernels.mjs';

const [BATCH, INPUTS, HIDDEN, CLASSES] = [48, 16, 40, 4];

const prefixed = (prefix, state) => Object.entries(state).map(([key, tensor]) => [prefix + key, tensor]);

/** The entries of `tensors` under `prefix`, without it. */
export function stateUnder(prefix, tensors) {
  const own = Object.entries(tensors).filter(([key]) => key.startsWith(prefix));
  return Object.fromEntries(own.map(([key, tensor]) => [key.slice(prefix.length), tensor]));
}

export class SmallModel {
  constructor(device, { Optimizer = ws.FusedAdam, seed = 1, ...options } = {}) {
    this.half = { dtype: 'float16', device };
    const dense = (...shape) => ({
      value: ws.randn(shape, { ...this.half, seed, std: 0.2 }),
      grad: ws.zeros(shape, this.half),
    });
    this.layers = [dense(INPUTS, HIDDEN), dense(HIDDEN, CLASSES)];
    this.norm = new ws.SyncBatchNorm(HIDDEN, { device, activation: 'relu', momentum: null });
    this.optimizer = new Optimizer(
      [{ parameters: this.layers, weightDecay: 0.01 }, { parameters: this.norm.parameters() }],
      { lr: 0.02, maxGradNorm: 0.5, lossScale: { initial: 256, growthInterval: 4 }, ...options },
    );
    this.inputs = ws.zeros([BATCH, INPUTS], this.half);
    this.classWeights = ws.zeros([CLASSES], { device });
  }

  /** Loads the batch of this step. With `overflow` its gradients are too large for float16. */
  feed(step, { overflow = false } = {}) {
    this.inputs.copyFrom(ws.randn([BATCH, INPUTS], { ...this.half, seed: 100 + step }));
    this.classWeights.fill(overflow ? 1e30 : 1);
  }

  /** Learns which of the first inputs is the largest. Returns the loss. */
  step() {
    return ws.scope(() => {
      const { inputs, layers, norm, optimizer } = this;
      const labels = ws.argmax(inputs.slice(1, 0, CLASSES));
      const { output, saved } = norm.forward(ws.matmul(inputs, layers[0].value));
      const { loss, grad } = ws.softmaxFocalLossWithGrad(ws.matmul(output, layers[1].value), labels, {
        weight: this.classWeights,
        gradOutput: optimizer.lossScale,
      });
      ws.matmul(output.transpose(), grad, { out: layers[1].grad });
      const hiddenGrad = norm.backward(ws.matmul(grad, layers[1].value.transpose()), saved);
      ws.matmul(inputs.transpose(), hiddenGrad, { out: layers[0].grad });
      optimizer.step();
      return loss;
    });
  }

  /** Steps `from` up to `to` of a fixed course, in which steps 3 and 9 overflow and step 5 lowers a learning rate. */
  train(from, to, runStep = () => this.step()) {
    for (let step = from; step < to; step++) {
      if (step === 5) this.optimizer.paramGroups[0].lr = 0.007;
      this.feed(step, { overflow: step === 3 || step === 9 });
      runStep();
    }
    return this;
  }

  state() {
    return Object.fromEntries([
      ...this.layers.map(({ value }, index) => [`layer${index}`, value]),
      ...prefixed('norm.', this.norm.stateDict()),
      ...prefixed('optimizer.', this.optimizer.stateDict()),
    ]);
  }

  loadValues(tensors) {
    this.layers.forEach(({ value }, index) => value.copyFrom(tensors[`layer${index}`]));
    this.norm.loadStateDict(stateUnder('norm.', tensors));
  }

  loadOptimizer(tensors) {
    this.optimizer.loadStateDict(stateUnder('optimizer.', tensors));
  }

  bits() {
    return bitsOf(this.state());
  }
}

export const OPTIMIZERS = {
  FusedAdam: {},
  ShardedAdam: { Optimizer: ws.ShardedAdam },
  'ShardedAdam with an e5m2 gather': { Optimizer: ws.ShardedAdam, gatherDType: 'float8_e5m2' },
};
