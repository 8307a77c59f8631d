// 784-512-256-10, with batch norm and ReLU after each hidden layer.
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import { CLASSES, PIXELS } from './dataset.mjs';

export function createNetwork({ dtype, device }: nn.Placement): nn.Sequential {
  return new nn.Sequential(
    new nn.Linear(PIXELS, 512, { bias: false, dtype, device }),
    new nn.BatchNorm(512, { activation: 'relu', device }),
    new nn.Linear(512, 256, { bias: false, dtype, device }),
    new nn.BatchNorm(256, { activation: 'relu', device }),
    new nn.Linear(256, CLASSES, { dtype, device }),
  );
}

/** Gives the function that takes one step on a batch and returns its loss, summed and divided by `normalizer`. */
export function trainer(network: nn.Sequential, optimizer: ws.FusedAdam, normalizer?: number) {
  const parameters = network.parameters();
  return (images: ws.Tensor, labels: ws.Tensor): ws.Tensor => {
    const loss = ws.gradients(parameters, () => ws.softmaxFocalLoss(network.forward(images), labels, { normalizer }), {
      gradOutput: optimizer.lossScale,
    });
    optimizer.step();
    return loss;
  };
}

export function predict(network: nn.Sequential, images: ws.Tensor): ws.Tensor {
  network.eval();
  const classes = ws.scope(() => ws.argmax(network.forward(images)));
  network.train();
  return classes;
}
