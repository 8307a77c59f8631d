import * as ws from 'warpstep';
import { deviceTest } from '../helpers/devices.mjs';
import { assertSameBits } from '../helpers/kernels.mjs';
import { OPTIMIZERS, SmallModel } from '../helpers/small-model.mjs';

for (const [name, options] of Object.entries(OPTIMIZERS)) {
  deviceTest(`${name}: a replayed run equals a called one, across skips and an lr change`, async (t, device) => {
    const [called, replayed] = [new SmallModel(device, options), new SmallModel(device, options)];
    const graph = ws.Graph.capture(() => replayed.step(), device);
    for (let step = 0; step < 14; step++) {
      let loss;
      called.train(step, step + 1, () => (loss = called.step()));
      replayed.train(step, step + 1, () => graph.replay());
      t.is(await graph.result.item(), await loss.item(), `step ${step}`);
    }
    // Both skips follow small gradients, so they count as bad batches, and the scale doubles every fourth clean step.
    t.like(await replayed.optimizer.stats(), { steps: 12, skippedSteps: 2, lossScale: 256 * 2 ** 3 });
    assertSameBits(t, await replayed.bits(), await called.bits());
    graph.dispose();
  });

  deviceTest(`${name}: the loss falls`, async (t, device) => {
    const model = new SmallModel(device, { ...options, lossScale: 256 });
    const losses = [];
    model.train(10, 110, () => losses.push(model.step().item()));
    const total = async (some) => (await Promise.all(some)).reduce((a, b) => a + b);
    const [early, late] = [await total(losses.slice(0, 5)), await total(losses.slice(-5))];
    t.true(late < early / 4, `from ${early} to ${late}`);
  });
}
