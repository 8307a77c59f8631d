import { messageOf } from '../../runtime/errors.js';
import { type Device, FusedAdam, scope, softmaxFocalLossWithGrad, SyncBatchNorm, tensor } from '../../index.js';
import type { Finding } from './finding.js';

const LR = 0.1;
const TOLERANCE = 1e-4;

function expectNear(what: string, actual: number, expected: number): void {
  if (!(Math.abs(actual / expected - 1) < TOLERANCE)) throw new Error(`${what} is ${actual}, not ${expected}`);
}

/** One training step that is small enough to work out by hand. */
function checkTrainingStep(device: Device): void {
  using norm = new SyncBatchNorm(2, { device, eps: 1e-9, group: null });
  using optimizer = new FusedAdam(norm.parameters(), { lr: LR, weightDecay: 0, group: null });
  scope(() => {
    // This normalises to [[-1, 1], [1, -1]], so each row's label has the probability sigmoid(2).
    const { output, saved } = norm.forward(tensor([1, 6, 3, 2], { device }).reshape([2, 2]));
    const { loss, grad } = softmaxFocalLossWithGrad(output, tensor([1, 0], { dtype: 'int32', device }));
    norm.backward(grad, saved);
    optimizer.step();

    const p = 1 / (1 + Math.exp(-2));
    expectNear('the loss', loss.readSync('float32')[0], -0.25 * (1 - p) ** 2 * Math.log(p));
    // Adam's first step is as long as the learning rate.
    expectNear('the stepped weight', norm.parameters()[0].value.readSync('float32')[0], 1 + LR);
  });
}

export function selfTest(device: Device): Finding {
  const name = `self-test ${device}`;
  try {
    checkTrainingStep(device);
    return { name, status: 'ok', detail: 'batch norm, focal loss and Adam give the right answers' };
  } catch (error) {
    const remedy = 'If the device has memory free, run `npx warpstep build --clean` to compile for this machine.';
    return { name, status: 'failed', detail: messageOf(error), remedy };
  }
}
