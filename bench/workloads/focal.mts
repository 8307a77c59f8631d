// A focal loss with its gradient.
import * as ws from 'warpstep';
import { expectValues, readRows, roundingOf, sampleIndices, withTensors } from './check.mjs';
import { allocate, random, randomLabels } from './data.mjs';
import { bytesPerElement, sigmoidFocal, softmaxFocal } from './reference.mjs';
import type { Workload } from './index.mjs';

/** `shape` is [rows, classes]. The gradient is allocated by each call, unless `outputOffset` asks for a place. */
export interface FocalSpec {
  op: 'focal';
  kind: 'sigmoid' | 'softmax';
  shape: number[];
  dtype: ws.DType;
  labels?: ws.DType;
  gamma?: number;
  inputOffset?: number;
  outputOffset?: number;
}

const KINDS = {
  sigmoid: { lossOnly: ws.sigmoidFocalLoss, withGrad: ws.sigmoidFocalLossWithGrad, reference: sigmoidFocal },
  softmax: { lossOnly: ws.softmaxFocalLoss, withGrad: ws.softmaxFocalLossWithGrad, reference: softmaxFocal },
};
const SAMPLED_LOGITS = 8192;

export function focal({
  kind,
  shape,
  dtype,
  labels: labelDType = 'int64',
  gamma = 2,
  inputOffset,
  outputOffset,
}: FocalSpec): Workload {
  const [rows, classes] = shape;
  const { lossOnly, withGrad, reference } = KINDS[kind];
  const logits = random(shape, { dtype, seed: 1, std: 2, offset: inputOffset });
  const labels = randomLabels(rows, kind === 'sigmoid' ? classes + 1 : classes, labelDType);
  const out = outputOffset === undefined ? undefined : allocate(shape, dtype, outputOffset).fill(NaN);
  // Like a loss scale, gradOutput keeps the mean's gradient from underflowing in 16 bits.
  const options = { gamma, gradOutput: rows, out };

  const check = () =>
    withTensors(
      () => {
        const unreduced = lossOnly(logits, labels, { gamma, reduction: 'none' });
        const { loss, grad } = withGrad(logits, labels, options);
        return { loss, grad: grad.reshape(shape), unreduced, total: ws.sum(unreduced) };
      },
      async ({ loss, grad, unreduced, total }) => {
        const at = sampleIndices(rows, Math.min(512, Math.ceil(SAMPLED_LOGITS / classes)));
        const [x, t, actualGrad, actualLosses] = await Promise.all(
          [logits, labels, grad, unreduced].map((tensor) => readRows(tensor, at)),
        );
        const expected = reference(x, t, classes, { gamma, reduction: 'none' });
        expectValues('the gradient', actualGrad, expected.grad, roundingOf(dtype));
        expectValues('the unreduced loss', actualLosses, expected.loss, roundingOf('float32'));
        expectValues('the loss', [await loss.item()], [(await total.item()) / rows], roundingOf('float32'));
      },
    );

  return {
    bytes: rows * (2 * classes * bytesPerElement(dtype) + bytesPerElement(labelDType)),
    run: () => {
      ws.scope(() => void withGrad(logits, labels, options));
    },
    check,
    held: out ? [logits, labels, out] : [logits, labels],
  };
}
