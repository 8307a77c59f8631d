import * as ws from 'warpstep';

/** a² × b */
const squareTimes = ws.differentiable((a, b) => {
  const square = ws.mul(a, a);
  return {
    output: ws.mul(square, b),
    backward: (grad) => [ws.mul(ws.mul(ws.mul(a, b), 2), grad), ws.mul(square, grad)],
  };
});
const identity = ws.differentiable((x) => ({ output: x, backward: (grad) => [grad] }));

// prettier-ignore
export default {
  gradients: { refuses: { shapes: [[]], fn: (x) => ws.gradients([], () => x) } },
  parameter: { constant: { shapes: [[3]], fn: (x) => ws.parameter(x).grad } },
  detach: { constant: [{ shapes: [[3]], fn: (x) => ws.detach(x) }, { shapes: [[3]], fn: (x) => ws.detach(ws.mul(x, x)).slice(0, 1) }] },
  differentiable: [
    { shapes: [[2, 3], [2, 3]], fn: (a, b) => squareTimes(a, b) },
    { shapes: [[]], fn: (x) => squareTimes(x, x) },
    { shapes: [[3, 3]], fn: (x) => ws.add(identity(identity(x).transpose()), x) },
  ],
};
