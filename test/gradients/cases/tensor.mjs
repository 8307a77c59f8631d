import * as ws from 'warpstep';

const TO_HOST = 'gives host values';
const of = (shape, fn, options) => ({ shapes: [shape], fn, ...options });
/** Ops write a gradient through a view, or hand it one that is finished. This makes the first happen. */
const multiplied = (view) => (x, other) => ws.matmul(view(x), other);

// prettier-ignore
export default {
  'Tensor.reshape': [
    of([2, 6], (x) => x.reshape([3, -1, 2])),
    of([1, 1], (x) => x.reshape([])),
    of([2, 6], (x) => x.reshape([4, 3]).transpose()),
    { shapes: [[2, 6], [3, 2]], fn: multiplied((x) => x.reshape([4, 3])) },
  ],
  'Tensor.permute': [
    of([2, 3, 4], (x) => x.permute([2, 0, 1])),
    of([2, 3, 2], (x) => x.permute([-2, -1, 0])),
    { shapes: [[2, 3, 2], [2, 2]], fn: multiplied((x) => x.permute([1, 2, 0])) },
  ],
  'Tensor.transpose': [of([2, 3], (x) => x.transpose()), of([2, 3, 2], (x) => x.transpose(0, -2))],
  'Tensor.slice': [
    of([3, 7], (x) => x.slice(1, 1, -1, 2)),
    of([4, 3], (x) => x.slice(0, 1).slice(1, -2)),
    of([4], (x) => x.slice(0, 2, 3)),
    of([4], (x) => x.slice(0, 2, 2)),
    of([5], (x) => ws.mul(x.slice(0, 1), x.slice(0, 0, -1))),
    { shapes: [[3, 5], [2, 2]], fn: multiplied((x) => x.slice(1, 1, 5, 2)) },
  ],
  'Tensor.expand': [
    of([3, 1], (x) => x.expand([2, -1, 4])),
    of([], (x) => x.expand([1, 1])),
    of([1], (x) => x.expand([0])),
    of([3], (x) => x.expand([4, 3]).slice(0, 1).transpose()),
    { shapes: [[1, 3], [3, 2]], fn: multiplied((x) => x.expand([4, 3])) },
  ],
  'Tensor.view': {
    differentiable: of([3], (x) => x.view('float64')),
    constant: of([3], (x) => x.view('int64')),
    refuses: of([3], (x) => x.to({ dtype: 'float16' }).view('bfloat16')),
  },
  'Tensor.conj': [of([3], (x) => x.conj())],
  'Tensor.real': [of([3], (x) => x.real())],
  'Tensor.imag': 'takes only complex tensors, which never need a gradient',
  'Tensor.to': {
    differentiable: [
      of([2, 3], (x) => x.transpose().to()),
      of([2, 3], (x) => x.to({ device: 'cpu' })),
      of([], (x) => x.to({ device: 'cpu' })),
      of([2, 3], (x, { device }) => x.to({ pinned: true }).to({ device })),
      ...['float32', 'float16', 'bfloat16'].map((dtype) => of([2, 3], (x) => x.to({ dtype }), { coarse: true })),
    ],
    constant: ['int32', 'bool'].map((dtype) => of([3], (x) => x.to({ dtype }))),
    refuses: ['complex64', 'float8_e5m2'].map((dtype) => of([3], (x) => x.to({ dtype }))),
  },
  'Tensor.copyFrom': {
    refuses: [
      of([3], (x, { device }) => ws.zeros([3], { device }).copyFrom(x)),
      of([3], (x, { device }) => x.copyFrom(ws.zeros([3], { device }))),
    ],
  },
  'Tensor.fill': { refuses: [of([3], (x) => x.fill(0)), of([3], (x) => ws.mul(x, 2).slice(0, 1).fill(0))] },
  'Tensor.write': { refuses: of([1], (x) => x.write([1])) },
  'Tensor.read': TO_HOST,
  'Tensor.readSync': TO_HOST,
  'Tensor.toArray': TO_HOST,
  'Tensor.item': TO_HOST,
  'Tensor.bytes': TO_HOST,
  'Tensor.dispose': [of([3], (x) => {
    const doubled = ws.mul(x, 2);
    const squared = ws.mul(doubled, doubled);
    doubled.dispose();
    return squared;
  })],
  'Tensor.watchDisposal': 'is internal',
  Tensor: 'has an entry for each method',
};
