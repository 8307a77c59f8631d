import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame, summed } from '../helpers/assertions.mjs';
import { runFixture } from '../helpers/child.mjs';
import { cpuTest, deviceTest, gpuTest } from '../helpers/devices.mjs';
import { CHANNELS_LAST, isChannelsLast, withUpstream } from '../helpers/images.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor } from '../helpers/tensors.mjs';
import { bytesLeftBy } from '../helpers/work.mjs';
import { castValues, epsilon, FLOAT_DTYPES } from '../reference/cast.mjs';
import * as reference from '../reference/images.mjs';
import { sizeOf } from '../reference/layout.mjs';

const CASES = {
  '3 × 3': { shape: [2, 8, 13, 12], weight: [16, 8, 3, 3], padding: 1, bias: true, activation: 'relu' },
  '1 × 1': { shape: [3, 12, 7, 6], weight: [8, 12, 1, 1], bias: true },
  '1 × 1 with a stride': { shape: [3, 16, 7, 6], weight: [8, 16, 1, 1], stride: 2 },
  'a stem': { shape: [2, 3, 17, 14], weight: [8, 3, 7, 7], stride: 2, padding: 3 },
  'a stem whose rows are whole wide pixels': {
    shape: [2, 3, 9, 16],
    weight: [8, 3, 7, 7],
    stride: 2,
    padding: 3,
    bias: true,
    partSums: true,
  },
  'a stride that leaves pixels out': { shape: [1, 1, 9, 7], weight: [5, 1, 2, 4], stride: 2, activation: 'relu' },
  '36 outputs': { shape: [2, 8, 5, 5], weight: [36, 8, 3, 3], padding: 1, bias: true },
  'odd channels and uneven windows': {
    shape: [2, 5, 9, 11],
    weight: [3, 5, 2, 3],
    stride: [1, 3],
    padding: [2, 0],
    dilation: [3, 2],
    bias: true,
  },
  groups: { shape: [2, 6, 6, 5], weight: [4, 3, 3, 3], groups: 2, padding: 1, bias: true, activation: 'relu' },
  depthwise: { shape: [2, 8, 7, 7], weight: [8, 1, 3, 3], groups: 8, stride: 2, padding: 1 },
  'one pixel': { shape: [4, 8, 1, 1], weight: [8, 8, 3, 3], padding: 1 },
  'many pixels': { shape: [3, 2, 25, 23], weight: [2, 2, 3, 3], padding: 1 },
};

const absolute = (values) => values?.map(Math.abs);

async function check(t, device, dtype, layout, { shape, weight: weightShape, bias: hasBias, partSums, ...options }) {
  const random = new Random(7);
  const draw = (count) =>
    castValues(
      Array.from({ length: count }, () => random.normal()),
      dtype,
    );
  const outShape = reference.convolutionShape(shape, weightShape, options);
  const [x, weight, dy] = [shape, weightShape, outShape].map((each) => draw(sizeOf(each)));
  const bias = hasBias ? draw(weightShape[0]) : undefined;
  const place = (values, each) => makeTensor(values, { shape: each, dtype, device, ...layout });
  const parameters = {
    x: ws.parameter(place(x, shape)),
    weight: ws.parameter(place(weight, weightShape)),
    ...(bias && { bias: ws.parameter(makeTensor(bias, { dtype, device, offset: layout.offset })) }),
  };
  const upstream = place(dy, outShape);
  const convolve = () =>
    ws.conv2d(parameters.x.value, parameters.weight.value, { ...options, bias: parameters.bias?.value });
  const { y } = ws.gradients(Object.values(parameters), () => {
    const y = convolve();
    return { y, loss: withUpstream(y, upstream) };
  });

  t.deepEqual(y.shape, outShape);
  t.true(layout.order ? isChannelsLast(y) : y.isContiguous, `the result has strides ${y.strides}`);
  const close = async (label, tensor, expected, magnitudes, extra = () => 0) => {
    const bounds = summed({ dtype, magnitudes: Array.from(magnitudes), roundings: 8 });
    const atol = bounds.atol.map((bound, i) => bound + extra(i));
    assertClose(t, await tensor.read(), expected, { ...bounds, atol, label: `${label} in ${JSON.stringify(layout)}` });
  };
  const linear = reference.conv2d(x, shape, weight, weightShape, { ...options, bias });
  const sizes = reference.conv2d(absolute(x), shape, absolute(weight), weightShape, {
    ...options,
    bias: absolute(bias),
  });
  // Where cuDNN cannot fuse the bias, the product is rounded before it is added.
  const product = reference.conv2d(x, shape, weight, weightShape, options);
  const unfused = (i) => (bias && device !== 'cpu' ? (epsilon(dtype) / 2) * Math.abs(product[i]) : 0);
  const result = options.activation ? linear.map((value) => Math.max(value, 0)) : linear;
  await close('y', y, result, sizes, unfused);
  await close('y without a tape', convolve(), result, sizes, unfused);

  const actual = await y.read();
  const gated = options.activation ? dy.map((value, i) => (actual[i] > 0 ? value : 0)) : dy;
  const expected = reference.conv2dGradients(gated, x, shape, weight, weightShape, options);
  const magnitudes = reference.conv2dGradients(
    absolute(gated),
    absolute(x),
    shape,
    absolute(weight),
    weightShape,
    options,
  );
  // In 16 bits, such a stem's weight gradient is the sum of four rounded ones, each over every fourth column.
  const parts = (partSums && dtype.includes('16') ? [0, 1, 2, 3] : []).map((part) => {
    const own = gated.map((value, i) => (i % 4 === part ? value : 0));
    return reference.conv2dGradients(own, x, shape, weight, weightShape, options).weight;
  });
  const rounded = (i) => parts.reduce((sum, part) => sum + (epsilon(dtype) / 2) * Math.abs(part[i]), 0);
  for (const [name, { grad }] of Object.entries(parameters))
    await close(
      `the gradient of ${name}`,
      grad,
      expected[name],
      magnitudes[name],
      name === 'weight' ? rounded : undefined,
    );
}

for (const dtype of FLOAT_DTYPES) {
  for (const [name, sample] of Object.entries(CASES)) {
    deviceTest(`${dtype}: ${name}`, async (t, device) => {
      for (const layout of [{}, { order: CHANNELS_LAST }, { order: CHANNELS_LAST, offset: 1 }])
        await check(t, device, dtype, layout, sample);
    });
  }

  deviceTest(`${dtype}: NaN passes through the fused ReLU`, async (t, device) => {
    const x = ws.full([2, 16, 16, 64], NaN, { dtype, device }).permute([0, 3, 1, 2]);
    const options = { padding: 1, bias: ws.zeros([64], { dtype, device }), activation: 'relu' };
    t.true((await ws.conv2d(x, ws.full([64, 64, 3, 3], 1, { dtype, device }), options).read()).every(Number.isNaN));
  });
}

// Enough tiles for Winograd's kernel on any card, with the last tiles and channels of each block left over.
const TILED = { shape: [2, 17, 75, 77], weight: [19, 17, 3, 3] };

for (const [layout, options] of [
  [{}, { padding: [0, 3], bias: true, activation: 'relu' }],
  [{ order: CHANNELS_LAST }, { padding: 1, shape: [2, 17, 53, 55], weight: [67, 17, 3, 3] }],
]) {
  gpuTest(`float32: many 3 × 3 tiles in ${JSON.stringify(layout)}`, (t, device) =>
    check(t, device, 'float32', layout, { ...TILED, ...options }),
  );
}

gpuTest(
  'float32: among many 3 × 3 tiles, a NaN stays in its windows and whole numbers are exact',
  async (t, device) => {
    const x = ws.full(TILED.shape, 3, { device });
    for (const [row, column] of [
      [10, 10],
      [21, 30],
      [40, 51],
      [61, 61],
    ])
      x.slice(0, 1)
        .slice(1, 5, 6)
        .slice(2, row, row + 1)
        .slice(3, column, column + 1)
        .fill(NaN);
    const y = await ws.conv2d(x, ws.full(TILED.weight, 5, { device })).read();
    t.is(y.filter(Number.isNaN).length, 4 * 9 * 19);
    t.true(y.every((sum) => Number.isNaN(sum) || sum === 3 * 5 * 9 * 17));
  },
);

gpuTest('a 16-bit NCHW image that is not tiny goes through channels-last', (t, device) =>
  check(t, device, 'bfloat16', {}, { shape: [2, 13, 33, 31], weight: [19, 13, 3, 3], padding: 1, bias: true }),
);

gpuTest('a 16-bit stem that is not tiny is folded, with wide pixels and without', async (t, device) => {
  const stem = { weight: [16, 3, 7, 7], stride: 2, padding: 3, bias: true };
  await check(t, device, 'bfloat16', { order: CHANNELS_LAST }, { ...stem, shape: [2, 3, 61, 64], partSums: true });
  await check(t, device, 'float16', {}, { ...stem, shape: [2, 3, 61, 62] });
  await check(t, device, 'float16', {}, { shape: [2, 1, 259, 259], weight: [16, 1, 2, 4], stride: 2, partSums: true });
});

deviceTest('float32 keeps the bits that TF32 would drop', async (t, device) => {
  const value = 1 + 2 ** -12;
  const [nchw, nhwc] = [
    [8, 64, 16, 16],
    [8, 16, 16, 64],
  ].map((shape) => ws.full(shape, value, { device }));
  for (const x of [nchw, nhwc.permute([0, 3, 1, 2])])
    t.true((await ws.conv2d(x, ws.full([64, 64, 3, 3], 1, { device })).read()).every((sum) => sum === 576 * value));
});

deviceTest(
  'a shared weight sums its gradients, and a first use inside a capture gives the same bits',
  async (t, device) => {
    const draw = (shape, seed) => ws.randn(shape, { dtype: 'bfloat16', device, seed, std: 0.2 }).permute([0, 3, 1, 2]);
    const [x, weight] = [draw([2, 19, 21, 24], 1), draw([24, 3, 3, 24], 2)];
    const lossOf = (weights) =>
      ws.sum(weights.reduce((image, { value }) => ws.conv2d(image, value, { padding: 1, activation: 'relu' }), x));
    const shared = { value: weight, grad: ws.zeros(weight.shape, { device }) };
    const step = () => ws.gradients([shared], () => lossOf([shared, shared, shared, shared]));
    const graph = ws.Graph.capture(step, device);
    graph.replay();
    const replayed = await shared.grad.read();
    shared.grad.fill(NaN);
    t.is(
      bytesLeftBy(device, () => step().dispose()),
      0,
    );
    assertSame(t, await shared.grad.read(), replayed);

    const apart = [0, 1, 2, 3].map(() => ws.parameter(weight.to()));
    ws.gradients(apart, () => lossOf(apart));
    const parts = await Promise.all(apart.map(({ grad }) => grad.read()));
    const total = (term) => Array.from(replayed, (_, i) => parts.reduce((sum, part) => sum + term(part[i]), 0));
    assertClose(t, replayed, total(Number), { scale: total(Math.abs) });
  },
);

gpuTest('a depthwise kernel can be compiled inside a capture', async (t, device) => {
  const ones = (shape) => ws.full(shape, 1, { dtype: 'bfloat16', device }).permute([0, 3, 1, 2]);
  const [x, weight] = [ones([32, 58, 58, 96]), ones([96, 3, 3, 1])];
  const graph = ws.Graph.capture(() => {
    const y = ws.conv2d(x, weight, { groups: 96 });
    return [ws.min(y), ws.max(y)];
  }, device);
  graph.replay();
  t.deepEqual(await Promise.all(graph.result.map((extreme) => extreme.item())), [9, 9]);
  graph.dispose();
});

deviceTest('an empty batch gives an empty result and zero gradients', async (t, device) => {
  const weight = { value: ws.full([4, 3, 3, 3], 1, { device }), grad: ws.full([4, 3, 3, 3], 1, { device }) };
  const { y } = ws.gradients([weight], () => {
    const y = ws.conv2d(ws.zeros([0, 3, 5, 5], { device }), weight.value);
    return { y, loss: ws.sum(y) };
  });
  t.deepEqual(y.shape, [0, 4, 3, 3]);
  t.true((await weight.grad.read()).every((value) => value === 0));
});

cpuTest('bad arguments are named', (t, device) => {
  const [x, weight] = [ws.zeros([1, 4, 5, 5], { device }), ws.zeros([6, 4, 3, 3], { device })];
  const huge = ws.zeros([], { device }).expand([2 ** 20, 4, 32, 32]);
  const calls = [
    [() => ws.conv2d(x.reshape([4, 5, 5]), weight), /shape of x to be \[N, C, H, W\].*got \[4, 5, 5\]/],
    [() => ws.conv2d(x, weight.to({ dtype: 'float16' })), /dtype of weight to be float32, like x, got 'float16'/],
    [() => ws.conv2d(x, weight.slice(1, 1)), /shape of weight to be \[K, 4, rows, columns\].*got \[6, 3, 3, 3\]/],
    [() => ws.conv2d(x, weight.slice(1, 3), { groups: 4 }), /a multiple of 4/],
    [() => ws.conv2d(x, weight, { stride: 0 }), /stride to be an integer from 1/],
    [() => ws.conv2d(x, weight, { padding: [1, 1, 1] }), /padding to be .* a pair/],
    [() => ws.conv2d(x, weight, { dilation: 3 }), /to hold a window of \[3, 3\] dilated by \[3, 3\]/],
    [() => ws.conv2d(x, weight, { bias: ws.zeros([4], { device }) }), /shape of bias to be \[6\]/],
    [() => ws.conv2d(x, weight, { activation: 'gelu' }), /activation/],
    [() => ws.conv2d(huge, weight), /fewer than 2\^31 elements/],
  ];
  for (const [call, message] of calls) assertInvalid(t, call, message);
});

gpuTest('without cuDNN, the error says how to get it', async (t) => {
  const { stderr } = await runFixture('images/convolve.mjs', [], { env: { WARPSTEP_CUDNN: '/no/such/libcudnn.so.9' } });
  t.regex(stderr, /cuDNN 9, which conv2d needs on a GPU, could not be loaded.*libcudnn/);
});

gpuTest('cuDNN can be loaded inside a capture', async (t) => {
  const { stdout, stderr } = await runFixture('images/convolve.mjs');
  t.is(stdout.trim(), '72', stderr);
});
