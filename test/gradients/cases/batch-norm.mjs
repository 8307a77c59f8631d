import * as ws from 'warpstep';

/** A layer whose weight and bias are the given tensors. */
function normalize(x, weight, bias, { device, residual, training = true, ...options }) {
  const layer = new ws.SyncBatchNorm(x.shape[1], { device, dtype: 'float64', ...options });
  Object.assign(layer, { training });
  Object.assign(layer.weight, { value: weight });
  Object.assign(layer.bias, { value: bias });
  const { output } = layer.forward(x, { residual });
  layer.dispose();
  return output;
}

const [IMAGE, TABLE] = [[3, 2, 2, 3], [2]];
const refuses = (shapes, fn) => ({ refuses: { shapes, fn } });

export default {
  SyncBatchNorm: [
    ...[{}, { activation: 'relu' }, { training: false, activation: 'relu' }].map((options) => ({
      shapes: [IMAGE, TABLE, TABLE],
      fn: (x, weight, bias, { device }) => normalize(x, weight, bias, { device, ...options }),
    })),
    ...[{}, { activation: 'relu' }].map((options) => ({
      shapes: [IMAGE, TABLE, TABLE, IMAGE],
      fn: (x, weight, bias, residual, { device }) => normalize(x, weight, bias, { device, residual, ...options }),
    })),
  ],
  syncBnForwardMean: refuses([IMAGE], (x) => ws.syncBnForwardMean(x)),
  syncBnForwardVar: refuses([IMAGE, TABLE], (x, mean) => ws.syncBnForwardVar(x, mean)),
  syncBnForwardOutput: refuses([IMAGE, TABLE], (x, mean) => ws.syncBnForwardOutput(x, { mean, variance: mean }).output),
  syncBnBackwardParam: refuses([IMAGE], (dy) => ws.syncBnBackwardParam(dy, dy).biasGrad),
  syncBnBackwardData: refuses([IMAGE, TABLE], (dy, std) =>
    ws.syncBnBackwardData(dy, { weightGrad: std, biasGrad: std, norm: dy, std }),
  ),
};
