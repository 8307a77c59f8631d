import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import { assertClose, assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { allocatedBytes, bytesLeftBy } from '../helpers/work.mjs';

const valuesIn = (tensor) => Array.from(tensor.readSync('float64'));
const meanOf = (values) => values.reduce((a, b) => a + b) / values.length;

function load(layer, values) {
  const state = layer.stateDict();
  for (const [key, data] of Object.entries(values)) state[key].write(data);
  return layer;
}

/** Within five standard errors of the mean and the mean square of a distribution with these second and fourth moments. */
function assertMoments(t, values, second, fourth) {
  const count = values.length;
  t.true(Math.abs(meanOf(values)) < 5 * Math.sqrt(second / count));
  t.true(Math.abs(meanOf(values.map((x) => x * x)) - second) < 5 * Math.sqrt((fourth - second ** 2) / count));
}

deviceTest("initial values have PyTorch's shapes and distributions", (t, device) => {
  const layers = [
    [new nn.Linear(25, 400, { device }), [400, 25], 1 / 5],
    [new nn.Conv2d(12, 400, [2, 3], { groups: 2, device }), [400, 6, 2, 3], 1 / 6],
  ];
  for (const [{ weight, bias }, shape, bound] of layers) {
    t.deepEqual([weight.value.shape, bias.value.shape], [shape, [400]]);
    for (const values of [weight.value, bias.value].map(valuesIn)) {
      t.true(values.every((x) => Math.abs(x) <= Math.fround(bound)));
      assertMoments(t, values, bound ** 2 / 3, bound ** 4 / 5);
    }
  }
  const table = new nn.Embedding(100, 50, { device }).weight.value;
  t.deepEqual(table.shape, [100, 50]);
  assertMoments(t, valuesIn(table), 1, 3);
  for (const { weight, bias } of [new nn.LayerNorm(2, { device }), new nn.BatchNorm(2, { device })])
    t.deepEqual([...valuesIn(weight.value), ...valuesIn(bias.value)], [1, 1, 0, 0]);
});

deviceTest('layers differ from each other, and repeat with their seeds on any device', (t, device) => {
  const start = (options) =>
    new nn.Linear(1, 8, { device, ...options }).parameters().flatMap(({ value }) => valuesIn(value));
  nn.manualSeed(5);
  const [first, second] = [start(), start()];
  t.is(new Set([...first, ...second]).size, 32);
  nn.manualSeed(5);
  const seeded = start({ seed: 1 });
  t.deepEqual([start({ device: 'cpu' }), start({ dtype: 'float64' })], [first, second]);
  nn.manualSeed(6);
  t.is(new Set([...first, ...second, ...seeded, ...start()]).size, 64);
  t.deepEqual(start({ seed: 1 }), seeded);
});

deviceTest('Linear takes any number of leading dims', (t, device) => {
  const layer = load(new nn.Linear(2, 3, { device }), { weight: [1, 2, 3, 4, 5, 6], bias: [10, 20, 30] });
  for (const leading of [[], [1], [1, 1]]) {
    const y = layer.forward(ws.tensor([1, -2], { shape: [...leading, 2], device }));
    t.deepEqual(y.shape, [...leading, 3]);
    t.deepEqual(valuesIn(y), [7, 15, 23]);
  }
});

deviceTest('Conv2d is channels-last, and passes its options on', (t, device) => {
  const options = { stride: [2, 1], padding: 2, dilation: [1, 2], groups: 2, activation: 'relu' };
  const layer = new nn.Conv2d(4, 6, [3, 2], { ...options, device });
  for (const tensor of [layer.weight.value, layer.weight.grad]) t.true(tensor.permute([0, 2, 3, 1]).isContiguous);
  const x = ws.randn([1, 4, 5, 5], { device, seed: 1 });
  const expected = ws.conv2d(x, layer.weight.value, { ...options, bias: layer.bias.value });
  options.stride[0] = 1;
  t.deepEqual(layer.forward(x).shape, [1, 6, 4, 7]);
  assertSame(t, valuesIn(layer.forward(x)), valuesIn(expected));
  t.is(
    String(layer),
    "Conv2d(4, 6, [ 3, 2 ], { stride: [ 2, 1 ], padding: 2, dilation: [ 1, 2 ], groups: 2, activation: 'relu' }), 78 parameters",
  );
});

deviceTest('BatchNorm adds a residual, and in evaluation uses its running statistics', (t, device) => {
  const layer = new nn.BatchNorm(1, { device, eps: 0, momentum: 1, activation: 'relu' });
  const column = (...values) => ws.tensor(values, { shape: [values.length, 1], dtype: 'float16', device });
  t.deepEqual(valuesIn(layer.forward(column(1, 5), { residual: column(0.5, 2) })), [0, 3]);
  t.deepEqual([valuesIn(layer.runningMean), valuesIn(layer.runningVar), layer.momentum], [[3], [8], 1]);
  layer.training = false;
  assertClose(t, valuesIn(layer.forward(column(7))), [Math.SQRT2], { dtype: 'float16' });
  t.is(layer.weight.value.dtype, 'float32');
});

deviceTest('LayerNorm, Embedding and the layers without state', (t, device) => {
  const expectValues = (layer, x, expected) =>
    assertClose(t, valuesIn(layer.forward(x)), expected, { label: `${layer}` });
  const x = ws.tensor([-1, 3], { device });
  expectValues(load(new nn.LayerNorm(2, { device, eps: 12 }), { weight: [2, 4], bias: [5, 0] }), x, [4, 2]);
  expectValues(new nn.LayerNorm(2, { device, eps: 0, bias: false }), x, [-1, 1]);
  const indices = ws.tensor([[1, 0]], { dtype: 'uint8', device });
  expectValues(load(new nn.Embedding(2, 2, { device }), { weight: [1, 2, 3, 4] }), indices, [3, 4, 1, 2]);
  const sigmoid = (v) => 1 / (1 + Math.exp(-v));
  const formulas = [
    [new nn.Identity(), (v) => v],
    [new nn.ReLU(), (v) => Math.max(v, 0)],
    [new nn.Sigmoid(), sigmoid],
    [new nn.Tanh(), Math.tanh],
    [new nn.SiLU(), (v) => v * sigmoid(v)],
    [new nn.GELU({ approximate: 'tanh' }), (v) => v * sigmoid(Math.sqrt(8 / Math.PI) * (v + 0.044715 * v ** 3))],
  ];
  for (const [layer, formula] of formulas) expectValues(layer, x, [-1, 3].map(formula));
  expectValues(new nn.GELU(), x, [-0.15865525393145707, 2.99595030590511]);
  const image = ws.tensor([1, 2, 3, 4, 5, 6, 7, 8], { shape: [1, 2, 2, 2], device }).permute([0, 3, 1, 2]);
  expectValues(new nn.MaxPool2d([2, 1], { stride: 1 }), image, [5, 7, 6, 8]);
  expectValues(new nn.Flatten(), image, [1, 3, 5, 7, 2, 4, 6, 8]);
  t.deepEqual(new nn.Flatten().forward(image).shape, [1, 8]);
});

deviceTest('Dropout draws anew on each call and replay, and follows p and training', (t, device) => {
  const [layer, other] = [0, 1].map(() => new nn.Dropout(0.5, { device }));
  const ones = ws.full([64], 1, { device });
  const graph = ws.Graph.capture(() => layer.forward(ones), device);
  const replayed = () => (graph.replay(), valuesIn(graph.result));
  const masks = [valuesIn(layer.forward(ones)), valuesIn(other.forward(ones)), replayed(), replayed()];
  t.is(new Set(masks.map(String)).size, 4);
  t.deepEqual([...new Set(masks.flat())].sort(), [0, 2]);
  other.loadStateDict(layer.stateDict());
  t.deepEqual(valuesIn(other.forward(ones)), replayed());

  layer.p = 0;
  other.training = false;
  for (const idle of [layer, other]) {
    const y = idle.forward(ones);
    t.deepEqual(valuesIn(y), Array(64).fill(1));
    y.dispose();
    t.false(ones.isDisposed);
  }
});

cpuTest('an assigned weight or bias is used, and one that does not fit is refused', (t, device) => {
  const table = load(new nn.Embedding(1, 2, { device }), { weight: [3, 4] });
  const head = new nn.Linear(2, 1, { device });
  head.weight = table.weight;
  head.bias = undefined;
  const index = ws.zeros([1], { dtype: 'int32', device });
  const loss = ws.gradients(head.parameters(), () => head.forward(table.forward(index)));
  t.deepEqual([valuesIn(loss), valuesIn(table.weight.grad)], [[25], [6, 8]]);
  assertInvalid(
    t,
    () => (head.weight = table.weight.value),
    /^Linear: expected weight to be a parameter of shape \[1, 2\]/,
  );
  assertInvalid(t, () => (head.bias = table.weight), /^Linear: expected bias to be a parameter of shape \[1\]/);
  assertInvalid(t, () => (table.bias = table.weight), /no property 'bias'/);
});

deviceTest('Sequential frees each result once the next layer has run', (t, device) => {
  const x = ws.zeros([2 ** 14], { device });
  const seen = [];
  class Probe extends nn.Module {
    forward(input) {
      seen.push(Math.round((allocatedBytes(device) - before) / (4 * x.size)));
      return input;
    }
  }
  const model = new nn.Sequential(new Probe(), ...[0, 1, 2].flatMap(() => [new nn.ReLU(), new Probe()]));
  const before = allocatedBytes(device);
  model.forward(x).dispose();
  t.deepEqual(seen, [0, 1, 1, 1]);
  t.is(allocatedBytes(device), before);
  new nn.Sequential(new Probe()).forward(x).dispose();
  t.false(x.isDisposed);

  model.layers.push(new nn.Linear(2, 2, { device }));
  t.is(
    bytesLeftBy(device, () =>
      assertInvalid(t, () => model.forward(x), /^Linear.forward: .* \[..., 2\], got \[16384\]/),
    ),
    0,
  );
});

cpuTest('bad arguments are named, and leave nothing behind', (t, device) => {
  const refusals = [
    [() => new nn.Linear(0, 2), /^Linear: expected inputs to be an integer of at least 1, got 0/],
    [() => new nn.Linear(2, 2, { dtype: 'int32' }), /^Linear: expected dtype/],
    [() => new nn.Linear(2, 2, { biass: false }), /unknown option 'biass'/],
    [() => new nn.Embedding(2, 2, { seed: 0.5 }), /^Embedding: expected seed to be an integer/],
    [() => new nn.Conv2d(4, 6, 3, { groups: 4 }), /^Conv2d: expected groups to be a divisor of 4 inputs and 6 outputs/],
    [() => new nn.Conv2d(4, 6, 3, { stride: 0 }), /^Conv2d: expected stride/],
    [() => new nn.Conv2d(4, 6, 3, { activation: 'gelu' }), /^Conv2d: expected activation/],
    [() => new nn.MaxPool2d(), /^MaxPool2d: expected size/],
    [() => new nn.LayerNorm(2, { eps: -1 }), /^LayerNorm: expected eps/],
    [() => new nn.GELU({ approximate: 'erf' }), /^GELU: expected approximate/],
    [() => new nn.Dropout(1.5), /^Dropout: expected p to be a number from 0 to 1/],
    [() => new nn.Sequential(new nn.ReLU(), ws.relu), /^Sequential: expected layer 1 to be a Module with a forward/],
    [
      () => ws.Graph.capture(() => new nn.Linear(2, 2, { device }), device),
      /^Linear: not allowed inside Graph.capture/,
    ],
  ];
  for (const [action, message] of refusals) t.true(bytesLeftBy(device, () => assertInvalid(t, action, message)) <= 0);
  const half = ws.zeros([2], { dtype: 'float16', device });
  assertInvalid(t, () => new nn.Linear(2, 2, { device }).forward(half), /dtype of x to be the weight's, float32/);
});
