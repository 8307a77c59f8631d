// What an optimizer decides on the device: clipping, skipping and the loss scale.
import * as ws from 'warpstep';
import { AdamPair, parameterOf, trainingBits } from '../helpers/adam-cases.mjs';
import { assertClose, assertRejects } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { assertSameBits } from '../helpers/kernels.mjs';
import { FLOAT_DTYPES } from '../reference/cast.mjs';

/** An optimizer over one element, and run(gradient, count), which steps and resolves to the stats. */
function single(device, options, Optimizer = ws.FusedAdam) {
  const parameter = parameterOf(device, [1], 0);
  const optimizer = new Optimizer([parameter], options);
  const run = (gradient, count = 1) => {
    parameter.grad.fill(gradient);
    for (let step = 0; step < count; step++) optimizer.step();
    return optimizer.stats();
  };
  return { parameter, optimizer, run };
}

for (const Optimizer of [ws.FusedAdam, ws.ShardedAdam]) {
  const { name } = Optimizer;

  deviceTest(`${name}: clipping uses the norm of all unscaled gradients, and never enlarges`, async (t, device) => {
    const specs = [2049, 5, 300].map((size) => ({ size, dtype: 'float64' }));
    for (const maxGradNorm of [0.5, 1000]) {
      const pair = new AdamPair(device, specs, { lr: 0.1, maxGradNorm, lossScale: 128 }, { Optimizer });
      pair.step();
      pair.step();
      await pair.assertAgree(t);
    }
  });

  deviceTest(`${name}: one bad gradient anywhere skips the step, bit for bit`, async (t, device) => {
    const specs = FLOAT_DTYPES.flatMap((dtype) => [16, 1].map((offset) => ({ size: 2051, dtype, offset })));
    const pair = new AdamPair(device, specs, { lr: 0.1, weightDecay: 0.05 }, { Optimizer });
    const learnt = async () => {
      const bits = await trainingBits(pair.parameters, pair.optimizer);
      return Object.fromEntries(Object.entries(bits).filter(([key]) => /^(value\.|state\.|step$)/.test(key)));
    };
    pair.step();
    const before = await learnt();
    for (const [index, { dtype }] of specs.entries()) {
      const squareOverflows = { float64: 1e200, float16: -Infinity }[dtype] ?? 2 ** 70;
      const { grad } = pair.parameters[index];
      for (const [position, bad] of Object.entries({ 0: NaN, 1234: squareOverflows, 2050: Infinity })) {
        const element = grad.slice(0, Number(position), Number(position) + 1).fill(bad);
        pair.optimizer.step();
        pair.reference.skippedSteps++;
        element.fill(1);
      }
      assertSameBits(t, await learnt(), before);
    }
    pair.step();
    await pair.assertAgree(t);
  });

  deviceTest(`${name}: a dynamic scale follows skips and clean steps`, async (t, device) => {
    const lossScale = { initial: 256, growthInterval: 3 };
    const pair = new AdamPair(device, [{ size: 9, dtype: 'float16' }], { lr: 0.1, lossScale }, { Optimizer });
    const scales = [];
    for (const event of '..x...xx......') {
      pair.step(([grad]) => event === 'x' && (grad[4] = Infinity));
      scales.push(await pair.optimizer.lossScale.item());
    }
    t.deepEqual(scales, [256, 256, 128, 128, 128, 256, 128, 64, 64, 64, 128, 128, 128, 256]);
    await pair.assertAgree(t);
  });

  deviceTest(`${name}: 100 skips in a row raise ERR_DIVERGED, and training can go on`, async (t, device) => {
    const { run } = single(device, {}, Optimizer);
    await run(NaN, 99);
    await run(1);
    t.like(await run(NaN, 99), { steps: 1, skippedSteps: 198 });
    await assertRejects(t, run(NaN), 'ERR_DIVERGED', /100 steps in a row were skipped/);
    t.like(await run(1), { steps: 2, skippedSteps: 199 });
  });
}

deviceTest("'dynamic' starts at 65536 and doubles after 2000 clean steps", async (t, device) => {
  const { optimizer, run } = single(device, { lossScale: 'dynamic' });
  t.deepEqual(await optimizer.stats(), { steps: 0, skippedSteps: 0, lossScale: 65536, gradNorm: undefined });
  t.like(await run(65536, 1999), { lossScale: 65536, gradNorm: 1 });
  t.like(await run(65536), { steps: 2000, lossScale: 131072, gradNorm: 1 });
});

deviceTest('a dynamic scale never reaches 0 or infinity, and a fixed one stays', async (t, device) => {
  const shrunk = await single(device, { lossScale: { initial: 2 ** -120 } }).run(NaN, 90);
  t.true(shrunk.lossScale > 0 && shrunk.lossScale < 2 ** -120);
  const grown = await single(device, { lossScale: { initial: 2 ** 120, growthInterval: 1 } }).run(1, 90);
  t.true(grown.lossScale > 2 ** 120 && grown.lossScale < Infinity);
  t.is(grown.steps, 90);
  t.like(await single(device, { lossScale: 8 }).run(Infinity), { skippedSteps: 1, lossScale: 8 });
});

deviceTest('only an element, not the sum of all squares, can overflow', async (t, device) => {
  const optimizer = new ws.FusedAdam([parameterOf(device, Array(4096).fill(1), 2 ** 63)]);
  optimizer.step();
  t.like(await optimizer.stats(), { steps: 1, gradNorm: 2 ** 69 });
});

deviceTest('it is the unscaled gradient whose square must be finite', async (t, device) => {
  t.like(await single(device, { lossScale: 2 ** 40 }).run(2 ** 80), { steps: 1, gradNorm: 2 ** 40 });
  t.like(await single(device, { lossScale: 2 ** -40 }).run(2 ** 40), { steps: 0, skippedSteps: 1 });
});

deviceTest('a zero gradient moves nothing, also with clipping', async (t, device) => {
  const { parameter, run } = single(device, { maxGradNorm: 1 });
  t.like(await run(0), { steps: 1, gradNorm: 0 });
  t.is(await parameter.value.item(), 1);
});

deviceTest('without skipNonFinite a NaN goes through, to its own element only', async (t, device) => {
  const parameter = parameterOf(device, [1, 1], 1);
  parameter.grad.write([NaN, 1]);
  const optimizer = new ws.FusedAdam([parameter], { lr: 0.25, skipNonFinite: false });
  optimizer.step();
  t.deepEqual(await optimizer.stats(), { steps: 1, skippedSteps: 0, lossScale: 1, gradNorm: undefined });
  assertClose(t, await parameter.value.read(), [NaN, 0.75]);
});

deviceTest('the norm of many chunks has the same bits in every run', async (t, device) => {
  const run = () => {
    const parameters = [400_001, 7, 30_000].map((size, seed) => ({
      value: ws.zeros([size], { device }),
      grad: ws.randn([size], { device, seed }),
    }));
    const optimizer = new ws.FusedAdam(parameters, { maxGradNorm: 1 });
    optimizer.step();
    return trainingBits(parameters, optimizer);
  };
  const first = await run();
  for (let repeat = 0; repeat < 3; repeat++) assertSameBits(t, await run(), first);
});
