import * as ws from 'warpstep';

const each = (names, entryOf) => Object.fromEntries(names.map((name) => [name, entryOf(ws[name])]));
const PAIRS = [
  [
    [2, 3],
    [2, 3],
  ],
  [[2, 1], [3]],
  [[3], []],
];

export default {
  ...each(['neg', 'abs', 'exp', 'relu', 'sigmoid', 'tanh', 'silu'], (op) => [{ shapes: [[2, 3]], fn: (x) => op(x) }]),
  ...each(['log', 'sqrt'], (op) => [{ shapes: [[4]], positive: true, fn: (x) => op(x) }]),
  ...each(['add', 'sub', 'mul', 'maximum', 'minimum'], (op) => [
    ...PAIRS.map((shapes) => ({ shapes, fn: (a, b) => op(a, b) })),
    { shapes: [[4]], fn: (x) => op(x, 0.25) },
    { shapes: [[2, 2]], fn: (x) => op(x, x.transpose()) },
  ]),
  div: [
    ...PAIRS.map((shapes) => ({ shapes, positive: true, fn: (a, b) => ws.div(a, b) })),
    { shapes: [[4]], fn: (x) => ws.div(x, 3) },
  ],
  gelu: ['none', 'tanh'].map((approximate) => ({ shapes: [[7]], fn: (x) => ws.gelu(x, { approximate }) })),
  pow: [0, 1, 2, 3, 4, -0.5].map((exponent) => ({ shapes: [[3]], positive: true, fn: (x) => ws.pow(x, exponent) })),
  clamp: [{ shapes: [[9]], fn: (x) => ws.clamp(x, { min: -0.5, max: 0.5 }) }],
  where: [
    { shapes: [[2, 3], [3]], fn: (a, b) => ws.where(ws.less(a, 0), a, b) },
    { shapes: [[5]], fn: (x) => ws.where(ws.less(x, 0), 1, x) },
  ],
  ...each(['less', 'lessEqual', 'greater', 'greaterEqual', 'equal', 'notEqual'], (op) => ({
    constant: { shapes: [[3], [3]], fn: (a, b) => op(a, b) },
  })),
  reluBackward: { refuses: { shapes: [[2], [2]], fn: (a, b) => ws.reluBackward(a, b) } },

  ...each(['sum', 'mean', 'max', 'min'], (op) => [
    ...[{}, { dim: 1 }, { dim: [0, 2] }, { dim: -1, keepDims: true }].map((options) => ({
      shapes: [[2, 3, 2]],
      fn: (x) => op(x, options),
    })),
    { shapes: [[2, 3, 2]], fn: (x) => op(x.permute([2, 0, 1]), { dim: 1, keepDims: true }) },
    { shapes: [[1]], fn: (x) => op(x) },
  ]),
  ...each(['argmax', 'argmin'], (op) => ({ constant: { shapes: [[2, 3]], fn: (x) => op(x) } })),
  ...each(['softmax', 'logSoftmax'], (op) => [
    ...[0, 1, 2].map((dim) => ({ shapes: [[2, 3, 2]], fn: (x) => op(x, { dim }) })),
    { shapes: [[2, 5]], fn: (x) => op(x.slice(1, 0, 3)) },
  ]),
  layerNorm: [
    { shapes: [[2, 2, 4], [4], [4]], fn: (x, weight, bias) => ws.layerNorm(x, { weight, bias }) },
    { shapes: [[4, 3]], fn: (x) => ws.layerNorm(x.transpose(), { eps: 0.1 }) },
  ],
  concat: [
    {
      shapes: [
        [2, 3],
        [1, 3],
      ],
      fn: (a, b) => ws.concat([a, b, a]),
    },
    {
      shapes: [
        [2, 3],
        [2, 1],
      ],
      fn: (a, b) => ws.concat([a, b], { dim: -1 }),
    },
  ],
  indexSelect: [
    {
      shapes: [[4, 3]],
      fn: (x, { device }) =>
        ws.indexSelect(
          x,
          ws.tensor(
            [
              [2, 0],
              [2, 3],
            ],
            { dtype: 'int32', device },
          ),
        ),
    },
    { shapes: [[2, 3]], fn: (x, { device }) => ws.indexSelect(x.transpose(), ws.tensor([1n, 1n], { device })) },
  ],
};
