import * as ws from 'warpstep';
import { device, FLOATS, make } from '../tensors.mjs';

function batchNorm(dtype: ws.DType): void {
  for (const shape of [
    [9, 5],
    [2, 3, 77],
    [70, 2, 64],
    [70, 2, 67],
    [600, 16],
    [601, 3],
    [20_001, 2],
    [3, 71, 5],
  ]) {
    const x = make(shape, dtype);
    const layer = new ws.SyncBatchNorm(shape[1], { device, activation: 'relu' });
    const { output, saved } = layer.forward(x);
    layer.backward(output, saved);
    layer.training = false;
    layer.forward(x);
    const mean = ws.syncBnForwardMean(x);
    const { norm, std } = ws.syncBnForwardOutput(x, { mean, variance: ws.syncBnForwardVar(x, mean) });
    ws.syncBnBackwardData(x, { ...ws.syncBnBackwardParam(x, norm), norm, std });
  }
}

for (const dtype of FLOATS) batchNorm(dtype);
