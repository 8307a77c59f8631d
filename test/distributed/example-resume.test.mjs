import { join } from 'node:path';
import * as ws from 'warpstep';
import { deviceTest } from '../helpers/devices.mjs';
import { scratchFolder } from '../helpers/ranks.mjs';
import { EXAMPLE, launchOn } from '../helpers/ranks-launcher.mjs';

const STEPS_PER_EPOCH = Math.floor(8000 / 128);

deviceTest('the example on 2 ranks, stopped by Ctrl-C and resumed, equals an unbroken run', async (t, device) => {
  const folder = scratchFolder(t);
  const [resumed, unbroken] = ['resumed', 'unbroken'].map((name) => join(folder, `${name}.safetensors`));
  const train = (path, epochs, ...rest) =>
    launchOn(t, device, 2, [EXAMPLE, '--checkpoint', path, '--epochs', epochs, ...rest]);

  // So many epochs that the signal always arrives in time.
  const stopped = train(resumed, 1000);
  await stopped.printed(/epoch 1\//g);
  process.kill(-stopped.child.pid, 'SIGINT');
  await stopped.assertExit(t, 0);
  const [[, step]] = await stopped.printed(/saved step (\d+)/g);

  const epochs = Math.floor(step / STEPS_PER_EPOCH) + 1;
  const runs = [train(resumed, epochs, '--resume'), train(unbroken, epochs)];
  await Promise.all(runs.map((run) => run.assertExit(t, 0)));
  const [actual, expected] = await Promise.all([resumed, unbroken].map((path) => ws.load(path, { device: 'cpu' })));
  t.deepEqual(actual.metadata, { step: String(epochs * STEPS_PER_EPOCH) });
  t.deepEqual(Object.keys(actual.tensors), Object.keys(expected.tensors));
  for (const [key, tensor] of Object.entries(expected.tensors))
    t.is(Buffer.compare(await actual.tensors[key].bytes(), await tensor.bytes()), 0, key);
});
