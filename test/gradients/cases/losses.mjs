import * as ws from 'warpstep';

const labels = ({ device }) =>
  ws.tensor(
    [
      [2, -1],
      [0, 1],
    ],
    { dtype: 'int32', device },
  );
const softLabels = ({ device }) => ws.rand([2, 3], { seed: 1, dtype: 'float64', device });
const classWeights = ({ device }) => ws.tensor([0.5, 2, 1.5], { device });

function casesOf(lossOf, options) {
  return [
    { shapes: [[2, 2, 3]], fn: (x, on) => lossOf(x, labels(on)) },
    {
      shapes: [[2, 3, 2]],
      fn: (x, on) => lossOf(x, labels(on), { ...options, dim: 1, reduction: 'none', weight: classWeights(on) }),
    },
    { shapes: [[2, 3, 2]], fn: (x, on) => lossOf(x.transpose(), labels(on), { normalizer: ws.tensor([2, 3], on) }) },
    { shapes: [[2, 3]], fn: (x, on) => lossOf(x, softLabels(on), { ...options, weight: classWeights(on) }) },
    { shapes: [[2, 3]], fn: (x, on) => lossOf(x, softLabels(on), { reduction: 'none' }) },
  ];
}

const refusalOf = (withGrad) => ({ refuses: { shapes: [[2, 2, 3]], fn: (x, on) => withGrad(x, labels(on)).loss } });

export default {
  sigmoidFocalLoss: casesOf(ws.sigmoidFocalLoss, { gamma: 1.5, alpha: 0.3 }),
  softmaxFocalLoss: casesOf(ws.softmaxFocalLoss, { gamma: 1.5, alpha: null }),
  crossEntropy: casesOf(ws.crossEntropy, { labelSmoothing: 0.2 }),
  smoothL1Loss: [
    {
      shapes: [
        [2, 3],
        [2, 3],
      ],
      fn: (x, target, on) => ws.smoothL1Loss(x, target, { weight: classWeights(on) }),
    },
    {
      shapes: [
        [3, 2],
        [2, 3],
      ],
      fn: (x, target) => ws.smoothL1Loss(x.transpose(), target, { beta: 0, reduction: 'none' }),
    },
  ],
  sigmoidFocalLossWithGrad: refusalOf(ws.sigmoidFocalLossWithGrad),
  softmaxFocalLossWithGrad: refusalOf(ws.softmaxFocalLossWithGrad),
  crossEntropyWithGrad: refusalOf(ws.crossEntropyWithGrad),
  countPositives: { constant: { shapes: [[4]], fn: (x) => ws.countPositives(x.to({ dtype: 'int32' }), 3) } },
};
