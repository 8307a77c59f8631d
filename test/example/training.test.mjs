import { readFileSync } from 'node:fs';
import { folderWith, idxFiles } from '../fixtures/example/idx.mjs';
import { exampleLines } from '../fixtures/example/run.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';

deviceTest('it names its device, shows progress and reaches 0.80', async (t, device) => {
  const lines = await exampleLines(t, device);
  t.regex(lines[0], new RegExp(`^training on ${device} .* in ${device === 'cpu' ? 'float32' : 'float16'}`));
  t.is(lines.filter((line) => /^epoch \d\/8 +loss \d\.\d+$/.test(line)).length, 8);
  const [, accuracy] = /^validation accuracy (\d\.\d{3})$/.exec(lines.at(-1));
  t.true(Number(accuracy) >= 0.8, lines.at(-1));
});

deviceTest('Ctrl-C and then --resume end in the same checkpoint as an unbroken run', async (t, device) => {
  // The example looks for a Ctrl-C every 20 steps, which here falls inside an epoch.
  const stepsPerEpoch = 19;
  const data = folderWith(t, idxFiles(stepsPerEpoch * 128 + 5));
  const [resumedPath, unbrokenPath] = [checkpointPath(t), checkpointPath(t)];
  const argsFor = (path, epochs) => ['--data', data, '--checkpoint', path, '--epochs', epochs];

  const stopped = await exampleLines(t, device, argsFor(resumedPath, 100_000), /^epoch 1\//m);
  const [, step] = /^saved step (\d+) to .*--resume$/.exec(stopped.at(-1));
  const epochs = Math.floor(Number(step) / stepsPerEpoch) + 1;
  const [resumed, unbroken] = await Promise.all([
    exampleLines(t, device, [...argsFor(resumedPath, epochs), '--resume']),
    exampleLines(t, device, argsFor(unbrokenPath, epochs)),
  ]);
  t.deepEqual(resumed.slice(1), unbroken.slice(-2));
  t.true(readFileSync(resumedPath).equals(readFileSync(unbrokenPath)));
});
