import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { checkLayer } from '../helpers/batch-norm-cases.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { assertSameBits, bitsOf, DIFFERENCE_TOLERANCE, finiteDifferences, peakBytesOf } from '../helpers/kernels.mjs';
import { Random } from '../helpers/random.mjs';
import { AWKWARD_LAYOUTS, makeTensor } from '../helpers/tensors.mjs';
import { batchNormBackward, batchNormForward } from '../reference/batch-norm.mjs';
import { FLOAT_DTYPES } from '../reference/cast.mjs';

const column = (device, values) => ws.tensor(values, { device }).reshape([-1, 1]);

/** [N, C, H, W] in each of its two usual memory orders. */
function bothLayouts([batch, channels, height, width], options) {
  const channelsLast = ws.randn([batch, height, width, channels], options).permute([0, 3, 1, 2]);
  return [channelsLast.to(), channelsLast];
}

deviceTest('a worked example', async (t, device) => {
  const layer = new ws.SyncBatchNorm(1, { device });
  const { saved } = layer.forward(column(device, [0, 2, 4, 6]));
  const dx = layer.backward(column(device, [1, 0, 0, 0]), saved);
  // The figures have six decimals.
  assertClose(t, await layer.runningVar.read(), [1.566667], { atol: 5e-7 });
  assertClose(t, await dx.read(), [0.134164, -0.178885, -0.044721, 0.089442], { atol: 1e-6 });
});

deviceTest('[9999, 10000, 10001] has a variance of 2/3', async (t, device) => {
  const { output } = new ws.SyncBatchNorm(1, { device, eps: 0 }).forward(column(device, [9999, 10000, 10001]));
  assertClose(t, await output.read(), [-Math.sqrt(3 / 2), 0, Math.sqrt(3 / 2)]);
});

deviceTest('evaluation uses the running statistics and leaves them, forward and backward', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    for (const channelsLast of [false, true]) {
      await checkLayer(t, device, { shape: [3, 5, 7, 7], dtype, channelsLast, training: false, activation: 'relu' });
    }
  }
});

deviceTest('backward follows the mode and statistics of its own forward', async (t, device) => {
  const layer = new ws.SyncBatchNorm(1, { device, eps: 0 });
  const dy = column(device, [1, 0, 0, 0]);
  layer.training = false;
  const evaluated = layer.forward(column(device, [0, 2, 4, 6])).saved;
  layer.training = true;
  const trained = layer.forward(column(device, [0, 2, 4, 6])).saved;
  const expected = await layer.backward(dy, trained).read();
  layer.forward(column(device, [100, -5, 3]));
  assertClose(t, await layer.backward(dy, evaluated).read(), [1, 0, 0, 0]);
  layer.training = false;
  assertSame(t, await layer.backward(dy, trained).read(), expected);
});

deviceTest('a null momentum averages all batches, and only training counts one', async (t, device) => {
  const layer = new ws.SyncBatchNorm(1, { device, momentum: null });
  for (const width of [2, 4, 12]) layer.forward(column(device, [0, width]));
  layer.training = false;
  layer.forward(column(device, [50, 70]));
  assertClose(t, await layer.runningMean.read(), [(1 + 2 + 6) / 3]);
  assertClose(t, await layer.runningVar.read(), [(2 + 8 + 72) / 3]);
  t.is(await layer.stateDict().num_batches_tracked.item(), 3);
});

deviceTest('an empty batch leaves the running statistics, and one value leaves the variance', async (t, device) => {
  const layer = new ws.SyncBatchNorm(1, { device });
  layer.runningMean.fill(2);
  const running = async () => [await layer.runningMean.item(), await layer.runningVar.item()];
  for (const shape of [
    [0, 1],
    [0, 1, 40],
    [2, 1, 0],
  ]) {
    for (const { grad } of layer.parameters()) grad.fill(5);
    const { output, saved } = layer.forward(ws.zeros(shape, { device }));
    t.deepEqual(layer.backward(output, saved).shape, shape);
    for (const { grad } of layer.parameters()) assertClose(t, await grad.read(), [0]);
    assertSame(t, await running(), [2, 1]);
  }
  assertClose(t, await layer.forward(column(device, [12])).output.read(), [0]);
  assertClose(t, await running(), [3, 1]);
});

deviceTest('backward writes the parameter gradients, or adds to them', async (t, device) => {
  const layer = new ws.SyncBatchNorm(1, { device, eps: 0 });
  const { saved } = layer.forward(column(device, [-1, 1]));
  const gradsAfter = (options) => {
    layer.backward(column(device, [2, 5]), saved, options);
    return Promise.all(layer.parameters().map(({ grad }) => grad.item()));
  };
  assertClose(t, await gradsAfter(), [3, 7]);
  assertClose(t, await gradsAfter({ accumulate: true }), [6, 14]);
  assertClose(t, await gradsAfter(), [3, 7]);
});

deviceTest('without affine there are no parameters', (t, device) => {
  const layer = new ws.SyncBatchNorm(2, { device, affine: false });
  t.deepEqual([layer.weight, layer.bias, layer.parameters()], [undefined, undefined, []]);
});

deviceTest('a NaN spoils its own channel only, also through ReLU', async (t, device) => {
  for (const x of bothLayouts([2, 3, 6, 6], { device, seed: 1 })) {
    x.slice(0, 1).slice(1, 1, 2).slice(2, 5).slice(3, 5).fill(NaN);
    const output = await new ws.SyncBatchNorm(3, { device, activation: 'relu' }).forward(x).output.read();
    t.true(output.every((value, i) => Number.isNaN(value) === (Math.floor(i / 36) % 3 === 1)));
  }
});

deviceTest('x and gradOutput may each have any strides, and either dtype of parameters', async (t, device) => {
  const shape = [3, 4, 5];
  const random = new Random();
  const [x, dy] = [random.values(60, 'float32'), random.values(60, 'float32')];
  const forward = batchNormForward(x, shape);
  const { inputGrad } = batchNormBackward(dy, shape, forward);
  const layouts = Object.values(AWKWARD_LAYOUTS).map((layoutOf) => ({ shape, device, ...layoutOf(shape) }));
  for (const [dtype, inputDType] of [
    ['float32', 'float64'],
    ['float64', 'float32'],
  ]) {
    const layer = new ws.SyncBatchNorm(4, { device, dtype });
    const tolerance = { dtype: inputDType, scale: 4 };
    for (const layout of layouts) {
      const { output, saved } = layer.forward(makeTensor(x, { ...layout, dtype: inputDType }));
      assertClose(t, await output.read(), forward.output, tolerance);
      for (const other of layouts) {
        const dx = layer.backward(makeTensor(dy, { ...other, dtype: inputDType }), saved);
        assertClose(t, await dx.read(), inputGrad, tolerance);
      }
    }
  }
});

for (const [training, activation] of [[true], [true, 'relu'], [false, 'relu']]) {
  const mode = `${training ? 'training' : 'evaluation'}${activation ? ' with ReLU' : ''}`;
  deviceTest(`gradients match finite differences in ${mode}`, async (t, device) => {
    const random = new Random(3);
    const point = { x: random.values(18), weight: [1.5, -0.7], bias: [0.2, 0.4] };
    const dy = random.values(18);
    const tensorOf = (values) => ws.tensor(Float64Array.from(values), { shape: [3, 2, 3], device });
    const layer = new ws.SyncBatchNorm(2, { device, dtype: 'float64', activation });
    layer.training = training;
    const forwardAt = ({ x, weight, bias }) => {
      layer.weight.value.write(weight);
      layer.bias.value.write(bias);
      return layer.forward(tensorOf(x));
    };
    const lossAt = async (where) => (await forwardAt(where).output.read()).reduce((sum, y, i) => sum + y * dy[i], 0);
    const dx = layer.backward(tensorOf(dy), forwardAt(point).saved);
    for (const [label, grad] of Object.entries({ x: dx, weight: layer.weight.grad, bias: layer.bias.grad })) {
      const slopes = await finiteDifferences(point[label], (moved) => lossAt({ ...point, [label]: moved }));
      assertClose(t, await grad.read(), slopes, { ...DIFFERENCE_TOLERANCE, label });
    }
  });
}

deviceTest('every run gives the same bits', async (t, device) => {
  for (const x of bothLayouts([16, 6, 57, 57], { device, seed: 1 })) {
    const run = () => {
      const layer = new ws.SyncBatchNorm(6, { device, activation: 'relu' });
      const { output, saved } = layer.forward(x);
      const dx = layer.backward(x, saved);
      return bitsOf({ ...layer.stateDict(), output, dx, weightGrad: layer.weight.grad, biasGrad: layer.bias.grad });
    };
    const first = await run();
    for (let repeat = 0; repeat < 3; repeat++) assertSameBits(t, await run(), first);
  }
});

deviceTest('it keeps its input for backward, and allocates little but its results', async (t, device) => {
  for (const x of bothLayouts([16, 8, 128, 128], { dtype: 'float16', device, seed: 1 })) {
    const layer = new ws.SyncBatchNorm(8, { device, activation: 'relu' });
    const { saved } = layer.forward(x);
    t.is(saved.input.pointer, x.pointer);
    const limit = 1.125 * 2 * x.size;
    t.true((await peakBytesOf(device, () => layer.forward(x))) < limit);
    t.true((await peakBytesOf(device, () => layer.backward(x, saved))) < limit);
  }
});

deviceTest('the layer outlives the scope that made it, and what a forward saves does not', async (t, device) => {
  let layer, saved;
  ws.scope(() => {
    layer = new ws.SyncBatchNorm(1, { device });
    ({ saved } = layer.forward(column(device, [0, 20])));
  });
  assertClose(t, await layer.runningMean.read(), [1]);
  assertThrows(t, () => layer.backward(column(device, [1, 1]), saved), 'ERR_DISPOSED', /saved.input/);
  layer.dispose();
  layer.dispose();
  assertThrows(t, () => layer.forward(column(device, [1, 1])), 'ERR_DISPOSED', /the layer has been disposed/);
});

deviceTest('bad arguments are named, and change nothing', async (t, device) => {
  const create = (channels, options) => () => new ws.SyncBatchNorm(channels, { device, ...options });
  assertInvalid(t, create(0), /^SyncBatchNorm: expected channels .*got 0/);
  assertInvalid(t, create(2.5), /channels .*got 2.5/);
  assertInvalid(t, create(3, { eps: -1 }), /eps .*got -1/);
  assertInvalid(t, create(3, { momentum: 2 }), /momentum .*got 2/);
  assertInvalid(t, create(3, { activation: 'gelu' }), /activation .*'relu', got 'gelu'/);
  assertInvalid(t, create(3, { dtype: 'float16' }), /dtype .*got 'float16'/);
  assertInvalid(t, create(3, { afine: true }), /unknown option 'afine'/);

  const zeros = (shape, dtype) => ws.zeros(shape, { dtype, device });
  const layer = create(3)();
  const { output, saved } = layer.forward(zeros([2, 3]));
  const before = await bitsOf(layer.stateDict());
  assertInvalid(t, () => layer.forward(zeros([2, 4])), /shape of x to be \[N, 3, \.\.\.\], got \[2, 4\]/);
  assertInvalid(t, () => layer.forward(zeros([3])), /shape of x .*got \[3\]/);
  assertInvalid(t, () => layer.forward(zeros([2, 3], 'uint8')), /dtype of x .*got 'uint8'/);
  assertInvalid(t, () => layer.backward(zeros([1, 3]), saved), /shape of gradOutput to be \[2, 3\], got \[1, 3\]/);
  assertInvalid(t, () => layer.backward(zeros([2, 3], 'float16'), saved), /dtype of gradOutput to be float32/);
  assertInvalid(t, () => layer.backward(output), /saved to be an object, got undefined/);
  assertInvalid(t, () => layer.backward(output, { ...saved, statistics: output }), /shape of saved.statistics/);
  assertSameBits(t, await bitsOf(layer.stateDict()), before);
});

gpuTest('an input on another device is refused', (t, device) => {
  assertInvalid(t, () => new ws.SyncBatchNorm(1, { device }).forward(column('cpu', [1, 2])), /device of x .*got 'cpu'/);
});
