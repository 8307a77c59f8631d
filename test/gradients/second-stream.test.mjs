// In a CUDA graph, convolutions' weight gradients run on a second stream. No result may depend on that.
import * as ws from 'warpstep';
import { deviceTest } from '../helpers/devices.mjs';
import { valuesIn } from './building.mjs';

const convolve = (x, weight, bias) => ws.conv2d(x, weight, { padding: 1, bias });

/** Doubles x, and puts the gradient where the output was. */
const doubleFrugally = ws.differentiable((x) => {
  const output = ws.mul(x, 2);
  return { output, backward: (grad) => [ws.mul(grad, 2, { out: output })] };
});

const MODELS = {
  'a shortcut that shares its gradient with a convolution'(x, weight) {
    const trunk = ws.tanh(x);
    return ws.add(ws.conv2d(ws.upsampleNearest2d(trunk, { size: 12 }), weight, { stride: 2, padding: 1 }), trunk);
  },
  'a weight that convolutions and other ops share': (x, weight, bias) =>
    ws.mul(convolve(convolve(ws.mul(x, ws.mean(weight)), weight, bias), weight.transpose(), bias), ws.sum(bias)),
  'a bias beside a frozen weight': (x, weight, bias) => convolve(ws.tanh(x), ws.detach(weight), bias),
  "a backward function that overwrites a convolution's input": (x, weight) => convolve(doubleFrugally(x), weight),
};

for (const [title, model] of Object.entries(MODELS)) {
  deviceTest(`replayed and called gradients have the same bits with ${title}`, (t, device) => {
    const made = (shape, seed) => ws.randn(shape, { dtype: 'bfloat16', device, seed, std: 0.5 });
    const image = (shape, seed) => made(shape, seed).permute([0, 3, 1, 2]);
    const values = [image([2, 6, 6, 8], 1), image([8, 3, 3, 8], 2), made([8], 3)];
    const parameters = values.map((value) => ws.parameter(value));
    const step = () => {
      for (const accumulate of [false, true])
        ws.gradients(parameters, () => ws.sum(ws.sigmoid(model(...values))), { accumulate });
    };
    const grads = () => parameters.map(({ grad }) => valuesIn(grad));
    step();
    const called = grads();
    for (const { grad } of parameters) grad.fill(NaN);
    const graph = ws.Graph.capture(step, device);
    graph.replay();
    t.deepEqual(grads(), called);
    graph.dispose();
  });
}
