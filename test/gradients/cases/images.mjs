import * as ws from 'warpstep';

export default {
  conv2d: [
    {
      shapes: [[2, 4, 5, 4], [6, 2, 3, 2], [6]],
      fn: (x, weight, bias) =>
        ws.conv2d(x, weight, { bias, groups: 2, stride: [2, 1], padding: 1, dilation: [1, 2], activation: 'relu' }),
    },
    {
      shapes: [
        [1, 4, 4, 2],
        [2, 3, 3, 2],
      ],
      fn: (x, weight) => ws.conv2d(x.permute([0, 3, 1, 2]), weight.permute([0, 3, 1, 2])),
    },
  ],
  maxPool2d: [{ shapes: [[2, 2, 5, 4]], fn: (x) => ws.maxPool2d(x, { size: 3, stride: 2, padding: 1 }) }],
};
