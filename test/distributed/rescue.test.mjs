import * as ws from 'warpstep';
import { deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { launchOn } from '../helpers/ranks-launcher.mjs';
import { fixturePath } from '../helpers/ranks-process.mjs';

deviceTest('under the launcher, a rank that outlives its peer saves its state', async (t, device) => {
  const path = checkpointPath(t);
  const run = await launchOn(t, device, 2, [fixturePath('rescue.mjs'), path]).assertExit(t, 128 + 9);
  t.regex(run.stdout, /\[rank 0\] ERR_PEER_LOST/);
  const { tensors } = await ws.load(path, { device: 'cpu' });
  t.is(await tensors['norm.num_batches_tracked'].item(), 3);
});
