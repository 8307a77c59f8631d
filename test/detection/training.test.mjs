import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import * as ws from 'warpstep';
import { ResNet } from '../../examples/detection/resnet.mjs';
import { loadWeights } from '../../examples/detection/checkpoint.mjs';
import { RetinaNet } from '../../examples/detection/retinanet.mjs';
import { detect, scoreOf } from '../fixtures/detection/run.mjs';
import { patchesFolder } from '../fixtures/detection/voc.mjs';
import { assertClose } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest, gpuTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { assertSameBits, bitsOf } from '../helpers/kernels.mjs';

const smallRun = (data, ...more) => ['--data', data, '--model', 'small', ...more];

gpuTest('with no arguments it reaches AP50 0.5', async (t, device) => {
  const { lines } = await detect(t, device, []);
  t.log(lines.slice(-13).join('\n'));
  t.true(scoreOf(lines) >= 0.5, lines.join('\n'));
});

deviceTest('it shows progress, learns a few images by heart and draws them', async (t, device) => {
  const { lines, picture } = await detect(t, device, smallRun(await patchesFolder(t, 4), '--epochs', 100));
  t.regex(
    lines[0],
    new RegExp(`^training small on ${device} .* in ${device === 'cpu' ? 'float32' : 'bfloat16'}, 1 rank`),
  );
  t.is(lines.filter((line) => /^epoch (\d+)\/100 +step \1\/100 +loss \d+\.\d+$/.test(line)).length, 100);
  t.true(scoreOf(lines) >= 0.9, lines.slice(-8).join('\n'));
  t.true(existsSync(picture));
});

deviceTest('a step on 2 ranks, of 2 images and 1, equals the step on the 3 joined', async (t, device) => {
  const data = await patchesFolder(t, 3);
  const stepOn = async (ranks) => {
    const path = checkpointPath(t);
    await detect(t, device, smallRun(data, '--epochs', 1, '--dtype', 'float64', '--checkpoint', path), { ranks });
    return (await ws.load(path, { device: 'cpu' })).tensors;
  };
  const [shared, joined] = await Promise.all([2, 1].map(stepOn));
  t.deepEqual(Object.keys(shared), Object.keys(joined));
  // The first moments are a tenth of the gradients.
  t.true((await joined['optimizer.state.0.exp_avg'].read()).some((moment) => Math.abs(moment) > 1e-6));
  for (const [label, tensor] of Object.entries(joined)) {
    const [actual, expected] = await Promise.all([shared[label].read('float64'), tensor.read('float64')]);
    assertClose(t, actual, expected, { rtol: tensor.dtype === 'float64' ? 1e-9 : 1e-6, atol: 1e-11, label });
  }
});

for (const ranks of [1, 2]) {
  deviceTest(
    `on ${ranks} rank(s), Ctrl-C and --resume end in the same checkpoint as an unbroken run`,
    async (t, device) => {
      const data = await patchesFolder(t, 7);
      const [resumedPath, unbrokenPath] = [checkpointPath(t), checkpointPath(t)];
      const run = (path, more, options) =>
        detect(t, device, smallRun(data, '--epochs', 3, '--batch', 3, '--checkpoint', path, ...more), {
          ranks,
          ...options,
        });
      const [stopped, unbroken] = await Promise.all([
        run(resumedPath, [], { interrupted: true }),
        run(unbrokenPath, []),
      ]);
      // The CPU stops after the next step, which is inside an epoch, and a GPU at the epoch's end.
      t.regex(stopped.lines.at(-1), new RegExp(`^saved step ${device === 'cpu' ? 3 : 4} to .*--resume$`));
      const resumed = await run(resumedPath, ['--resume']);
      t.true(readFileSync(resumedPath).equals(readFileSync(unbrokenPath)));
      t.is(scoreOf(resumed.lines), scoreOf(unbroken.lines));
    },
  );
}

cpuTest("--weights takes a ResNet's, a detector's, and a detector's of other classes", async (t, device) => {
  const shape = { depth: 18, width: 2, device };
  const detector = (classes) => new RetinaNet({ ...shape, channels: 8, headDepth: 1, classes });
  const loadInto = async (model, source, change = {}) => {
    for (const { value } of source.parameters()) value.fill(0.5);
    const path = checkpointPath(t);
    await ws.save(path, { ...source.stateDict(), ...change });
    const [before, given] = await Promise.all([model, source].map((module) => bitsOf(module.stateDict())));
    await loadWeights(path, model);
    return { before, given, after: await bitsOf(model.stateDict()) };
  };
  const taking = (before, take) =>
    Object.fromEntries(Object.keys(before).map((key) => [key, take(key) ?? before[key]]));

  const backbone = await loadInto(detector(2), new ResNet({ ...shape, classes: 7 }));
  assertSameBits(
    t,
    backbone.after,
    taking(backbone.before, (key) => backbone.given[key.replace('backbone.body.', '')]),
  );
  const whole = await loadInto(detector(2), detector(2), { 'optimizer.step': ws.zeros([]) });
  assertSameBits(t, whole.after, whole.given);
  const other = await loadInto(detector(2), detector(5));
  assertSameBits(
    t,
    other.after,
    taking(other.before, (key) => (key.includes('cls_logits') ? undefined : other.given[key])),
  );

  const deeper = new ResNet({ ...shape, depth: 50, classes: 7 });
  await t.throwsAsync(loadInto(detector(2), deeper), { message: /run\.safetensors: .*layer1\.0\./ });
  await t.throwsAsync(loadInto(detector(2), deeper.fc), {
    message: /run\.safetensors: expected the weights of a ResNet/,
  });
});

cpuTest(
  'a bad command line is refused in one line, before training and with the checkpoint intact',
  async (t, device) => {
    const [data, otherData, path] = [await patchesFolder(t, 2), await patchesFolder(t, 2, ['blue']), checkpointPath(t)];
    await detect(t, device, smallRun(data, '--epochs', 1, '--checkpoint', path));
    const saved = readFileSync(path);
    const cut = checkpointPath(t);
    writeFileSync(cut, saved.subarray(0, 99));
    const refusals = [
      [['--epochs', '1.5'], /--epochs takes a whole number/],
      [['--model', 'vgg'], /--model takes one of small, resnet18, resnet50, not "vgg"/],
      [['--resume'], /--resume needs --checkpoint/],
      [['--picture', `${data}/missing/picture.png`], /ENOENT.*missing/],
      [['--picture', data], /is a folder/],
      [['--checkpoint', path], /exists; add --resume/],
      [smallRun(otherData, '--checkpoint', path, '--resume'), /its run has classes \["red"\], and this one \["blue"\]/],
      [smallRun(data, '--weights', cut), /run\.safetensors/],
    ];
    for (const [args, message] of refusals) {
      const { lines, stderr } = await detect(t, device, args, { code: 1 });
      t.regex(stderr, message);
      t.deepEqual([lines, stderr.trim().split('\n').length], [[''], 1]);
    }
    t.true(readFileSync(path).equals(saved));
  },
);
