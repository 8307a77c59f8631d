import * as ws from 'warpstep';
import { device, FLOATS, make } from '../tensors.mjs';

function batchNorm(dtype: ws.DType): void {
  for (const shape of [
    [9, 5],
    [2, 3, 77],
    [70, 2, 64],
    [70, 2, 67],
    [150, 8, 49],
    [2, 1, 9001],
    [600, 16],
    [601, 3],
    [20_001, 2],
    [3, 71, 5],
    [700, 64],
  ]) {
    const x = make(shape, dtype);
    const layer = new ws.SyncBatchNorm(shape[1], { device, activation: 'relu' });
    const { output, saved } = layer.forward(x);
    layer.backward(output, saved);
    layer.backward(x, layer.forward(x, { residual: x }).saved);
    layer.training = false;
    layer.forward(x);
    const mean = ws.syncBnForwardMean(x);
    const { norm, std } = ws.syncBnForwardOutput(x, { mean, variance: ws.syncBnForwardVar(x, mean) });
    const { weightGrad, biasGrad } = ws.syncBnBackwardParam(x, norm);
    ws.syncBnBackwardData(x, { weightGrad, biasGrad, norm, std });
  }
}

for (const dtype of FLOATS) batchNorm(dtype);

// The cooperative kernels: with more rows than their rings hold, a gradient of two terms, and a second attempt.
for (const value of [1, 1e30]) {
  const x = ws.parameter(make([value === 1 ? 7001 : 70, 2048], 'bfloat16').fill(value));
  const layer = new ws.SyncBatchNorm(2048, { device, activation: 'relu' });
  const handOver = ws.differentiable((a: ws.Tensor, b: ws.Tensor) => ({
    output: make([], 'float32'),
    backward: () => [a, b],
  }));
  ws.gradients([x], () => {
    const { output } = layer.forward(layer.forward(x.value).output, { residual: x.value });
    return handOver(output, output);
  });
}
