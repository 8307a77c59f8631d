import * as ws from 'warpstep';

/** The gradients of `inputs`, given that of fn's result. */
export function backward(inputs, gradOutput, fn) {
  const parameters = inputs.map((input) => ws.parameter(input));
  const attach = ws.differentiable((result) => ({
    output: ws.zeros([], { device: result.device }),
    backward: () => [gradOutput],
  }));
  ws.gradients(parameters, () => attach(fn(...inputs)));
  return parameters.map(({ grad }) => grad);
}
