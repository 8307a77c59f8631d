import { createRequire } from 'node:module';
import * as imported from 'warpstep';
import * as nn from 'warpstep/nn';
import { FusedAdam, gradients, randn, softmaxFocalLoss, softmaxFocalLossWithGrad, tensor, zeros } from 'warpstep';

const logits = { value: zeros([1, 2]), grad: zeros([1, 2]) };
const labels = tensor([1], { dtype: 'int32' });
const { loss } = softmaxFocalLossWithGrad(logits.value, labels, { out: logits.grad });
new FusedAdam([logits], { lr: 0.1 }).step();

const network = new nn.Sequential(
  new nn.Conv2d(1, 4, 3, { activation: 'relu' }),
  new nn.MaxPool2d(2),
  new nn.Flatten(),
  new nn.Linear(16, 2),
);
const optimizer = new FusedAdam(network.parameters(), { lr: 0.01 });
const [images, classes] = [randn([2, 1, 6, 6], { seed: 1 }), tensor([0, 1], { dtype: 'int32' })];
const networkLosses = Array.from({ length: 20 }, () => {
  const stepLoss = gradients(network.parameters(), () => softmaxFocalLoss(network.forward(images), classes));
  optimizer.step();
  return stepLoss.item();
});

const require = createRequire(import.meta.url);
const isSame = (required, namespace) => Object.keys(required).every((name) => required[name] === namespace[name]);
console.log(
  JSON.stringify({
    before: await loss.item(),
    after: await softmaxFocalLoss(logits.value, labels).item(),
    networkLosses: await Promise.all(networkLosses),
    sameModule: isSame(require('warpstep'), imported) && isSame(require('warpstep/nn'), nn),
  }),
);
