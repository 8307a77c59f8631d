import * as ws from 'warpstep';
import { deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { assertRanksFail, rankTests } from '../helpers/ranks.mjs';
import { launchOn } from '../helpers/ranks-launcher.mjs';
import { fixturePath } from '../helpers/ranks-process.mjs';
import { assertSurvival, startTraining } from '../helpers/ranks-survival.mjs';

deviceTest('under the launcher, a rank that outlives its peer saves its state', async (t, device) => {
  const path = checkpointPath(t);
  const run = await launchOn(t, device, 2, [fixturePath('rescue.mjs'), path]).assertExit(t, 128 + 9);
  t.regex(run.stdout, /\[rank 0\] ERR_PEER_LOST/);
  const { tensors } = await ws.load(path, { device: 'cpu' });
  t.is(await tensors['norm.num_batches_tracked'].item(), 3);
});

rankTests(
  { cpu: [2], gpu: [2] },
  {
    async 'one synchronize takes both a bad label and a killed peer'(t, world) {
      await startTraining(world);
      const [survivor, victim] = world.ranks;
      await survivor.run(({ ws, step, device }) => {
        const [logits, labels] = [ws.zeros([1, 2], { device }), ws.tensor(Int32Array.of(5), { device })];
        // First, since loading a kernel can wait for the collective that is about to be stuck.
        ws.softmaxFocalLoss(logits, labels);
        step.replay();
        ws.softmaxFocalLoss(logits, labels);
      });
      await victim.kill();
      const expected = { code: 'ERR_INVALID_LABEL', message: /\nAlso ERR_PEER_LOST: rank 1/ };
      await assertRanksFail(t, [survivor], ({ ws }) => ws.synchronize(), expected);
      await assertSurvival(t, [survivor], 'ERR_PEER_LOST');
    },
  },
);
