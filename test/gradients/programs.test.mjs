// Random programs of views and broadcasting ops, in which any value may be used several times or never.
import fc from 'fast-check';
import * as ws from 'warpstep';
import { deviceTest } from '../helpers/devices.mjs';
import { checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { assertDifferentiable, Problem } from './problem.mjs';

const MOST_DIMS = 4;
/** Keeps third derivatives, and with them the error of finite differences, small. */
const SHRINK = 0.25;

function broadcastable(a, b) {
  return a.shape.every((extent, dim) => [extent, 1].includes(b.shape.at(dim - a.shape.length) ?? 1) || extent === 1);
}

function reshaped(x, shape) {
  try {
    return x.reshape(shape);
  } catch {
    return x.to().reshape(shape);
  }
}

/** `other` as it is if it fits, or else its first element. */
const partner = (x, other) => (broadcastable(x, other) ? other : reshaped(other, [-1]).slice(0, 0, 1));
/** With at least one dim, and one of them picked by `n`. */
const alongDim = (op) => (x, _, n) => {
  const ranked = x.shape.length > 0 ? x : x.reshape([1]);
  return op(ranked, n % ranked.shape.length, n >> 2);
};
const twice = ws.differentiable((x) => ({ output: ws.mul(x, 2), backward: (grad) => [ws.mul(grad, 2)] }));

const STEPS = {
  add: (x, other) => ws.add(x, partner(x, other)),
  addToItself: (x) => ws.add(x, x),
  mul: (x, other) => ws.mul(ws.mul(x, partner(x, other)), SHRINK),
  // Its gradients are written or added in place, through whatever views lead to it.
  matmul: alongDim((x) => {
    const rows = reshaped(x, [x.shape[0], -1]);
    return ws.mul(ws.matmul(rows, rows.transpose()), SHRINK / rows.shape[1]);
  }),
  sum: alongDim((x, dim) => ws.sum(x, { dim })),
  transpose: alongDim((x, dim) => x.transpose(dim, 0)),
  rotate: (x) => x.permute(x.shape.map((_, dim) => (dim + 1) % x.shape.length)),
  slice: alongDim((x, dim, n) => x.slice(dim, n % x.shape[dim], undefined, 1 + ((n >> 2) % 2))),
  expand: (x) =>
    x.expand([...(x.shape.length < MOST_DIMS ? [2] : []), ...x.shape.map((extent) => Math.max(extent, 2))]),
  flatten: (x) => reshaped(x, [-1]),
  reverseShape: (x) => reshaped(x, x.shape.toReversed()),
  copy: (x) => x.to(),
  custom: (x) => twice(x),
};

const input = fc
  .array(fc.integer({ min: 1, max: 3 }), { maxLength: 3 })
  .chain((shape) => fc.record({ shape: fc.constant(shape), layout: layoutOptions(shape.length) }));
const recent = fc.nat(3);
const step = fc.tuple(fc.constantFrom(...Object.keys(STEPS)), recent, recent, fc.nat(63));

deviceTest('random programs match finite differences', (t, device) =>
  checkProperty(
    t,
    { inputs: fc.array(input, { minLength: 1, maxLength: 2 }), steps: fc.array(step, { minLength: 3, maxLength: 9 }) },
    (t, { inputs, steps }) => {
      const fn = (...args) => {
        const values = args.slice(0, -1);
        const back = (distance) => values.at(-1 - (distance % values.length));
        for (const [name, first, second, n] of steps) values.push(STEPS[name](back(first), back(second), n));
        return ws.add(back(0), partner(back(0), back(1)));
      };
      const shapes = inputs.map(({ shape }) => shape);
      const layouts = inputs.map(({ layout }) => layout);
      return assertDifferentiable(t, new Problem({ shapes, layouts, fn, positive: true }, device), 'the program');
    },
    { runs: 150 },
  ),
);
