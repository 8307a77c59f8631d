// A batch with a NaN in it and a float16 overflow look alike to an optimizer, and only one calls for a lower scale.
import * as ws from 'warpstep';
import { parameterOf } from '../helpers/adam-cases.mjs';
import { assertClose, assertRejects } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';

/** A float16 gradient that is the loss scale times a given size, worked out on the device like a real one. */
function scaledRun(device, options) {
  const parameter = { value: ws.zeros([1], { device }), grad: ws.zeros([1], { dtype: 'float16', device }) };
  const optimizer = new ws.FusedAdam([parameter], { lossScale: 'dynamic', ...options });
  const one = ws.full([1], 1, { device });
  /** With `hidden`, an activation's gradient of that size goes through float16 too, where ∞ × 0 makes a NaN. */
  const step = (size, hidden = 0) => {
    ws.scope(() => {
      const scale = ws.mul(one, optimizer.lossScale);
      const spoiler = ws.mul(ws.mul(scale, hidden).to({ dtype: 'float16' }), 0).to({ dtype: 'float32' });
      parameter.grad.copyFrom(ws.add(ws.mul(scale, size), spoiler));
    });
    optimizer.step();
  };
  const run = (count, sizeAt, hidden) => {
    for (let i = 0; i < count; i++) step(typeof sizeAt === 'number' ? sizeAt : sizeAt(i), hidden);
    return optimizer.stats();
  };
  return { parameter, optimizer, run };
}

const SMALL = 2 ** -12;

for (const bad of [NaN, Infinity]) {
  deviceTest(`one batch in 100 with ${bad} costs its own step and nothing else`, async (t, device) => {
    const { parameter, run } = scaledRun(device, { lr: 2 ** -10, eps: 0 });
    const stats = await run(4550, (i) => (i % 100 === 99 ? bad : SMALL));
    t.like(stats, { steps: 4505, skippedSteps: 45 });
    t.true(stats.lossScale >= 65536);
    // A constant gradient moves a value by lr.
    assertClose(t, [await parameter.value.item()], [-4505 * 2 ** -10], { rtol: 1e-3 });
  });

  deviceTest(`after 45 batches of ${bad} in a row the scale is back within 60 steps`, async (t, device) => {
    for (const before of [0, 10]) {
      const { run } = scaledRun(device);
      await run(before, SMALL);
      await run(45, bad);
      t.like(await run(60, SMALL), { lossScale: 65536, gradNorm: SMALL, skippedSteps: 45 });
    }
  });
}

deviceTest('NaN batches at any rate, or during the recovery from a burst, leave a useful scale', async (t, device) => {
  const random = new Random(1);
  const patterns = {
    'every other': (i) => i % 2 === 1,
    'three in ten': () => random.uniform(0, 1) < 0.3,
    'bursts close together': (i) => i % 50 < 45 && i < 150,
    'pairs after a burst': (i) => i < 45 || i % 20 < 2,
  };
  for (const [name, isBad] of Object.entries(patterns)) {
    const { lossScale } = await scaledRun(device).run(600, (i) => (isBad(i) ? NaN : SMALL));
    t.true(lossScale >= 1024, `${name}: ${lossScale}`);
  }
});

deviceTest('gradients that really are huge take the scale below 1, and it stays there', async (t, device) => {
  for (const hidden of [0, 2 ** 24]) {
    const { run } = scaledRun(device);
    // 2^24 × 2^-9 is the first to fit, 25 halvings from 2^16.
    t.like(await run(500, 2 ** 24, hidden), { lossScale: 2 ** -9, skippedSteps: 25, gradNorm: 2 ** 24 });
  }
});

deviceTest('an overflow that shows only as NaN, beside small gradients, costs few steps', async (t, device) => {
  const { run } = scaledRun(device);
  await run(10, SMALL);
  // The activation's gradient fits float16 at a scale of 512, and not at 1024.
  const { lossScale, skippedSteps } = await run(1500, SMALL, 100);
  t.is(lossScale, 512);
  t.true(skippedSteps <= 20, `${skippedSteps} skips`);
  await run(45, NaN);
  t.like(await run(200, SMALL, 100), { lossScale: 512, gradNorm: SMALL });
});

deviceTest('a scale that the user has lowered is not regained', async (t, device) => {
  const { optimizer, run } = scaledRun(device);
  await run(10, SMALL);
  optimizer.lossScale.fill(128);
  t.like(await run(50, SMALL), { lossScale: 128 });
});

deviceTest('a small scale still grows between NaN batches', async (t, device) => {
  const { run } = scaledRun(device, { lossScale: { initial: 1, growthInterval: 200 } });
  t.like(await run(650, (i) => (i % 100 === 99 ? NaN : SMALL)), { lossScale: 8 });
});

deviceTest('a run that is saved in the middle of a recovery goes on with it', async (t, device) => {
  const course = (i) => (i < 20 ? NaN : SMALL);
  for (const stop of [10, 22, 30]) {
    const [first, second] = [scaledRun(device), scaledRun(device)];
    await first.run(stop, course);
    second.optimizer.loadStateDict(first.optimizer.stateDict());
    const rest = ({ run }) => run(35 - stop, (i) => course(stop + i));
    t.deepEqual(await rest(second), await rest(first));
  }
});

for (const Optimizer of [ws.FusedAdam, ws.ShardedAdam]) {
  deviceTest(`${Optimizer.name}: ERR_DIVERGED names the first gradient that is not finite`, async (t, device) => {
    const of = (gradient, size = 5000) => parameterOf(device, Array(size).fill(1), gradient);
    const diverge = (optimizer) => {
      for (let step = 0; step < 100; step++) optimizer.step();
      return optimizer.stats();
    };
    const [tied, late] = [of(1), of(1)];
    late.grad.slice(0, 4999).fill(Infinity);
    const listed = new Optimizer([of(1, 0), tied, tied, late, of(NaN)]);
    await assertRejects(t, diverge(listed), 'ERR_DIVERGED', / parameters\[3\].grad/);
    const groups = [{ parameters: [of(NaN)], frozen: true }, { parameters: [of(1), of(NaN), of(Infinity)] }];
    await assertRejects(t, diverge(new Optimizer(groups)), 'ERR_DIVERGED', / parameters\[1\].parameters\[1\].grad/);
  });
}
