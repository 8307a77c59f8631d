import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';

/** `make` gets a placement. After x come the layer's weight and bias, which are assigned to it. */
const through = (shapes, make) => ({
  shapes,
  fn(x, ...rest) {
    const { device } = rest.pop();
    const layer = make({ dtype: 'float64', device });
    rest.forEach((value, index) => {
      const name = ['weight', 'bias'][index];
      for (const own of Object.values(layer[name])) own.dispose();
      layer[name] = ws.parameter(value);
    });
    return layer.forward(x);
  },
});
const stateless = (make, shape = [2, 3]) => [through([shape], make)];

function embed(table, { device }) {
  const layer = new nn.Embedding(3, 2, { dtype: 'float64', device });
  layer.weight = ws.parameter(table);
  return layer.forward(ws.tensor([2, 0, 2], { dtype: 'int32', device }));
}

// prettier-ignore
export default {
  'nn.Linear': [[3], [2, 2, 3]].map((shape) => through([shape, [2, 3], [2]], (placed) => new nn.Linear(3, 2, placed))),
  'nn.Embedding': [{ shapes: [[3, 2]], fn: embed }],
  'nn.Conv2d': [through([[1, 2, 3, 3], [2, 2, 2, 2], [2]], (placed) => new nn.Conv2d(2, 2, 2, { ...placed, stride: 2, padding: 1 }))],
  'nn.BatchNorm': [through([[4, 2]], (placed) => new nn.BatchNorm(2, placed))],
  'nn.LayerNorm': [through([[2, 3], [3], [3]], (placed) => new nn.LayerNorm(3, placed))],
  'nn.Dropout': stateless(({ device }) => new nn.Dropout(0.5, { device, seed: 1 }), [12]),
  'nn.Sequential': stateless(() => new nn.Sequential(new nn.Tanh(), new nn.Identity(), new nn.Sigmoid())),
  'nn.MaxPool2d': stateless(() => new nn.MaxPool2d(2), [1, 1, 4, 4]),
  'nn.Flatten': [{ shapes: [[2, 2, 3]], fn: (x) => new nn.Flatten().forward(x.transpose()) }],
  ...Object.fromEntries(
    ['Identity', 'ReLU', 'GELU', 'SiLU', 'Sigmoid', 'Tanh'].map((name) => [`nn.${name}`, stateless(() => new nn[name]())]),
  ),
  'nn.Module': 'has no forward of its own',
  'nn.manualSeed': 'takes no tensor',
};
