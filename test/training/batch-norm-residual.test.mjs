// Residual blocks on the tape, where the output's gradient comes from two branches. Large batches repeat a small one,
// which has the same statistics.
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor } from '../helpers/tensors.mjs';
import { wideOf } from '../helpers/kernels.mjs';
import { batchNormBackward, batchNormForward, sumPerChannel } from '../reference/batch-norm.mjs';
import { castValues, epsilon, FLOAT_DTYPES } from '../reference/cast.mjs';
import { sizeOf } from '../reference/layout.mjs';

/** The first repeat's values, after checking that the rest are the same. */
async function readPeriod(t, tensor, repeats) {
  const bytes = Buffer.from((await tensor.bytes()).buffer);
  const period = bytes.length / repeats;
  t.true(bytes.subarray(period).equals(bytes.subarray(0, bytes.length - period)), 'every repeat is alike');
  return tensor.slice(0, 0, tensor.shape[0] / repeats).read();
}

async function check(
  t,
  device,
  { shape, dtype, repeats = 1, adds = true, relu = true, terms = 2, magnitude = 1, ...layout },
) {
  const random = new Random(4);
  const [size, wide] = [sizeOf(shape), wideOf(dtype)];
  const x = random.values(size, dtype, { mean: 3 * magnitude, std: magnitude });
  const [skip, ...branches] = Array.from({ length: 1 + terms }, () => random.values(size, dtype));
  const [weight, bias] = [1, 0].map((mean) => random.values(shape[1], wide, { mean, std: 0.25 }));
  const place = (values) => {
    const once = makeTensor(values, { shape, dtype, device, ...layout });
    return repeats === 1
      ? once
      : once
          .expand([repeats, ...shape])
          .to()
          .reshape([-1, ...shape.slice(1)]);
  };

  const layer = new ws.SyncBatchNorm(shape[1], { device, dtype: wide, activation: relu ? 'relu' : undefined });
  layer.weight.value.write(Float64Array.from(weight));
  layer.bias.value.write(Float64Array.from(bias));
  const [input, residual, upstreams] = [ws.parameter(place(x)), ws.parameter(place(skip)), branches.map(place)];
  const handOver = ws.differentiable(() => ({ output: ws.zeros([], { device }), backward: () => upstreams }));
  const { y } = ws.gradients([input, residual, ...layer.parameters()], () => {
    const y = layer.forward(input.value, adds ? { residual: residual.value } : {}).output;
    return { y, loss: handOver(...upstreams.map(() => y)) };
  });

  const label = `${dtype} ${JSON.stringify({ shape, repeats, adds, relu, terms, magnitude, ...layout })}`;
  const unit = 256 * epsilon(wide);
  const forward = batchNormForward(x, shape, { weight, bias });
  const linear = forward.output.map((value, i) => value + (adds ? skip[i] : 0));
  const output = await readPeriod(t, y, repeats);
  assertClose(t, output, relu ? linear.map((value) => Math.max(value, 0)) : linear, { dtype, atol: unit, label });

  const sums = castValues(
    branches[0].map((value, i) => value + (branches[1]?.[i] ?? 0)),
    dtype,
  );
  const passed = sums.map((value, i) => (relu && output[i] <= 0 ? 0 : value));
  const expected = batchNormBackward(passed, shape, forward, { weight });
  assertClose(t, await readPeriod(t, residual.grad, repeats), adds ? passed : passed.map(() => 0), { rtol: 0, label });
  assertClose(t, await readPeriod(t, input.grad, repeats), expected.inputGrad, {
    dtype,
    atol: unit / magnitude,
    label,
  });
  const atol = sumPerChannel(shape, (i) => unit * repeats * Math.abs(passed[i]));
  for (const name of ['weight', 'bias']) {
    const total = expected[`${name}Grad`].map((value) => value * repeats);
    assertClose(t, await layer[name].grad.read(), total, { dtype: wide, atol, label: `${label}: ${name}` });
  }
  if (magnitude === 1)
    assertClose(
      t,
      await layer.runningMean.read(),
      forward.mean.map((mean) => mean / 10),
      { dtype: wide, atol: unit, label },
    );
  t.is(await layer.stateDict().num_batches_tracked.item(), 1);
}

const VARIANTS = [{}, { terms: 1 }, { relu: false }, { adds: false }, { relu: false, terms: 1 }];

for (const dtype of FLOAT_DTYPES) {
  deviceTest(`${dtype}: every layout`, async (t, device) => {
    const layouts = [
      { shape: [3, 4, 8, 8] },
      { shape: [3, 3, 9, 9] },
      { shape: [5, 7, 3] },
      { shape: [2, 16, 5, 5], order: [0, 2, 3, 1] },
      { shape: [67, 5], offset: 1 },
      { shape: [70, 64] },
    ];
    for (const layout of layouts)
      for (const variant of VARIANTS) await check(t, device, { dtype, ...layout, ...variant });
  });
}

for (const dtype of ['float16', 'bfloat16']) {
  gpuTest(`${dtype}: channels-last batches that fit on the chip, and larger ones`, async (t, device) => {
    const sizes = [
      { shape: [31, 32], repeats: 1001 },
      { shape: [37, 64], repeats: 7001 },
      { shape: [13, 192], repeats: 301 },
      { shape: [17, 256], repeats: 3901 },
      { shape: [7, 2048], repeats: 1111 },
    ];
    for (const size of sizes) {
      for (const variant of [{}, { adds: false, terms: 1 }]) await check(t, device, { dtype, ...size, ...variant });
    }
  });
}

deviceTest('bfloat16 whose squares overflow float32 is still normalised', async (t, device) => {
  for (const adds of [true, false])
    await check(t, device, { dtype: 'bfloat16', shape: [37, 64], repeats: 200, magnitude: 2 ** 62, adds });
});

deviceTest("backward writes the residual's gradient", async (t, device) => {
  const column = (...values) => ws.tensor(values, { device }).reshape([-1, 1]);
  const layer = new ws.SyncBatchNorm(1, { device, activation: 'relu', eps: 0 });
  const { output, saved } = layer.forward(column(1, 1, 3, 3), { residual: column(3, 0, -2, 0) });
  const residualGrad = column(9, 9, 9, 9);
  const inputGrad = layer.backward(column(4, 5, 6, 8), saved, { residualGrad });
  assertSame(t, await output.read(), [2, 0, 0, 1]);
  assertSame(t, await residualGrad.read(), [4, 0, 0, 8]);
  assertSame(t, await inputGrad.read(), [2, -2, -4, 4]);
  assertInvalid(t, () => layer.forward(output, { residual: column(1) }), /shape of residual to be \[4, 1\]/);
  assertInvalid(t, () => layer.backward(output, layer.forward(output).saved, { residualGrad }), /no residualGrad/);
});
