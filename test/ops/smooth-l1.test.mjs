import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame, summed } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { wideOf } from '../helpers/kernels.mjs';
import { nativeCallsOf } from '../helpers/native-calls.mjs';
import { Random } from '../helpers/random.mjs';
import { AWKWARD_LAYOUTS, makeTensor } from '../helpers/tensors.mjs';
import { castValues, FLOAT_DTYPES } from '../reference/cast.mjs';
import { sizeOf } from '../reference/layout.mjs';
import { smoothL1 } from '../reference/smooth-l1.mjs';

/** Checks the unreduced loss, the mean, and the gradients of both arguments. */
async function check(t, device, sample) {
  const {
    shape,
    dtype = 'float32',
    targetDType = 'float32',
    weightShape,
    weightDType = 'float32',
    beta,
    layout,
  } = sample;
  const [label, random, size] = [JSON.stringify(sample), new Random(), sizeOf(shape)];
  const drawn = weightShape && castValues(random.integers(sizeOf(weightShape), 0, 3), weightDType);
  const weight = drawn && makeTensor(drawn, { shape: weightShape, dtype: weightDType, device });
  const weights = weight && Array.from(await weight.expand(shape).read('float64'));
  const values = random.values(size, dtype);
  const targets = random.values(size, targetDType).map((value, i) => (weights?.[i] === 0 ? NaN : value));
  const x = ws.parameter(makeTensor(values, { shape, dtype, device, ...layout }));
  const target = ws.parameter(makeTensor(targets, { shape, dtype: targetDType, device }));

  const { losses, slopes } = smoothL1(values, targets, { beta, weight: weights });
  const wide = wideOf(targetDType === 'float64' ? targetDType : dtype);
  const unreduced = ws.smoothL1Loss(x.value, target.value, { beta, weight, reduction: 'none' });
  t.deepEqual([unreduced.shape, unreduced.dtype], [shape, wide], label);
  assertClose(t, await unreduced.read(), losses, { dtype: wide, label });

  const mean = ws.gradients([x, target], () => ws.smoothL1Loss(x.value, target.value, { beta, weight }), {
    gradOutput: size,
  });
  const expected = [losses.reduce((a, b) => a + b, 0) / (size || 1)];
  assertClose(t, await mean.read(), expected, {
    ...summed({ dtype: wide, magnitudes: expected, roundings: 16 }),
    label,
  });
  assertClose(t, await x.grad.read(), slopes, { dtype, label });
  assertClose(
    t,
    await target.grad.read(),
    slopes.map((slope) => -slope),
    { dtype: targetDType, label },
  );
}

for (const dtype of FLOAT_DTYPES) {
  deviceTest(`${dtype}: matches the reference against every dtype of target and weight`, async (t, device) => {
    for (const [turn, other] of FLOAT_DTYPES.entries()) {
      const beta = [0, 0.5, undefined, 2][turn];
      await check(t, device, { shape: [1031], dtype, targetDType: other, beta });
      await check(t, device, { shape: [2, 150, 4], dtype, weightShape: [2, 150, 1], weightDType: other, beta });
    }
    await check(t, device, { shape: [2, 150, 4], dtype, weightShape: [2, 150, 1], weightDType: 'bool', beta: 0 });
    for (const weightShape of [[7], [150, 1]]) await check(t, device, { shape: [150, 7], dtype, weightShape });
  });
}

deviceTest('a weight broadcasts along any dims, whatever the layout of x', async (t, device) => {
  const shape = [3, 2, 5];
  for (const layoutOf of Object.values(AWKWARD_LAYOUTS)) {
    for (const weightShape of [[], [5], [2, 1], [3, 1, 1], [3, 2, 1], [2, 5], [3, 1, 5], shape])
      await check(t, device, { shape, weightShape, layout: layoutOf(shape) });
  }
  await check(t, device, { shape: [0, 4], weightShape: [0, 1] });
  await check(t, device, { shape: [] });
});

deviceTest("RetinaNet's call is one pass, with one normalizer or one for each image", async (t, device) => {
  const x = ws.parameter(ws.tensor([[[1, 2]], [[5, -3]]], { dtype: 'bfloat16', device }));
  const [target, weight] = [ws.full([2, 1, 2], 2, { device }), ws.full([2, 1, 1], 1, { dtype: 'bool', device })];
  for (const [divisors, value, slopes] of [
    [4, 2.25, [-0.25, 0, 0.25, -0.25]],
    [[0, 4], 3, [-1, 0, 0.25, -0.25]],
  ]) {
    const options = { beta: 0, weight, normalizer: ws.tensor(divisors, { device }) };
    let loss;
    const calls = nativeCallsOf(() => (loss = ws.gradients([x], () => ws.smoothL1Loss(x.value, target, options))));
    t.deepEqual(calls, ['smoothL1Loss', 'copy']);
    t.is(await loss.item(), value);
    assertSame(t, await x.grad.read(), slopes);
  }
});

deviceTest('each sample has its own normalizer, whatever its length', async (t, device) => {
  for (const length of [6, 8, 300]) {
    const [x, target] = [1, 0].map((value) => ws.full([3, length], value, { device }));
    const loss = ws.smoothL1Loss(x, target, { beta: 0, normalizer: ws.tensor([1, 2, 8], { device }) });
    t.is(await loss.item(), length * (1 + 1 / 2 + 1 / 8));
  }
});

deviceTest('a NaN that counts reaches the gradient, and a huge mean stays finite', async (t, device) => {
  const x = ws.parameter(ws.tensor([NaN, Infinity], { device }));
  ws.gradients([x], () => ws.smoothL1Loss(x.value, ws.zeros([2], { device }), { reduction: 'sum' }));
  assertSame(t, await x.grad.read(), [NaN, 1]);
  t.is(await ws.smoothL1Loss(ws.full([4096], 2 ** 127, { device }), ws.zeros([4096], { device })).item(), 2 ** 127);
});

deviceTest('bad arguments are named', (t, device) => {
  const [x, other] = [ws.zeros([2, 3], { device }), ws.zeros([2], { device })];
  assertInvalid(
    t,
    () => ws.smoothL1Loss(x, other),
    /^smoothL1Loss: expected the shape of target to be \[2, 3\], got \[2\]/,
  );
  assertInvalid(t, () => ws.smoothL1Loss(x, x, { beta: -1 }), /beta .*got -1/);
  assertInvalid(
    t,
    () => ws.smoothL1Loss(x, x, { weight: other }),
    /shape of weight to be one that broadcasts to \[2, 3\]/,
  );
  assertInvalid(
    t,
    () => ws.smoothL1Loss(x, x, { normalizer: 2, reduction: 'sum' }),
    /'mean' when a normalizer is given/,
  );
});
