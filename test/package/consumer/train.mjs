import { createRequire } from 'node:module';
import * as imported from 'warpstep';
import { FusedAdam, softmaxFocalLoss, softmaxFocalLossWithGrad, tensor, zeros } from 'warpstep';

const logits = { value: zeros([1, 2]), grad: zeros([1, 2]) };
const labels = tensor([1], { dtype: 'int32' });
const { loss } = softmaxFocalLossWithGrad(logits.value, labels, { out: logits.grad });
new FusedAdam([logits], { lr: 0.1 }).step();

const required = createRequire(import.meta.url)('warpstep');
console.log(
  JSON.stringify({
    before: await loss.item(),
    after: await softmaxFocalLoss(logits.value, labels).item(),
    sameModule: Object.keys(required).every((name) => required[name] === imported[name]),
  }),
);
