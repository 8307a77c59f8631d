import { runFixture } from '../helpers/child.mjs';
import { deviceTest } from '../helpers/devices.mjs';

deviceTest('the RetinaNet head starts at the loss of its prior, and learns', async (t, device) => {
  const { code, stdout, stderr } = await runFixture('../../examples/retinanet-head.mjs', [], {
    env: { WARPSTEP_DEVICE: device },
  });
  t.is(code, 0, stderr);
  t.true(stdout.startsWith(`training on ${device} `));

  const losses = Array.from(stdout.matchAll(/loss (\S+)/g), (match) => Number(match[1]));
  // At the prior, each positive costs this and the background next to nothing. The initial weights move a logit by
  // about 0.1, which is 2% of log(prior).
  const prior = 0.01;
  const lossOfPrior = -0.25 * (1 - prior) ** 2 * Math.log(prior);
  t.true(Math.abs(losses[0] / lossOfPrior - 1) < 0.02, stdout);
  t.true(losses.at(-1) < losses[0] / 20, stdout);
});
