import { deviceTest } from '../helpers/devices.mjs';
import { EXAMPLE, launchOn } from '../helpers/ranks-launcher.mjs';

deviceTest('the example reaches 0.80 on 2 ranks', async (t, device) => {
  const { stdout } = await launchOn(t, device, 2, [EXAMPLE]).assertExit(t, 0);
  t.regex(stdout, new RegExp(`^\\[rank 0\\] training on ${device} .* 2 rank`, 'm'));
  const accuracy = /^\[rank 0\] validation accuracy (\S+)$/m.exec(stdout)?.[1];
  t.log(`validation accuracy ${accuracy}`);
  t.true(Number(accuracy) >= 0.8, stdout);
});
