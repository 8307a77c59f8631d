import { writeFileSync } from 'node:fs';
import { gzipSync } from 'node:zlib';
import * as ws from 'warpstep';
import { folderWith, idxBytes, idxFiles } from '../fixtures/example/idx.mjs';
import { exampleLines, runExample } from '../fixtures/example/run.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';

const FILES = idxFiles(256);
const [IMAGES, LABELS] = Object.keys(FILES);

async function assertRefused(t, device, args, message) {
  const { code, stderr } = await runExample(device, args);
  t.is(code, 1, stderr);
  t.regex(stderr, message);
  t.is(stderr.trim().split('\n').length, 1, 'one line, and no stack trace');
}

deviceTest('--data takes plain and gzipped files alike', async (t, device) => {
  const gzipped = Object.fromEntries(Object.entries(FILES).map(([name, bytes]) => [`${name}.gz`, gzipSync(bytes)]));
  const [fromPlain, fromGzipped] = await Promise.all(
    [FILES, gzipped].map((files) => exampleLines(t, device, ['--data', folderWith(t, files), '--epochs', 2])),
  );
  t.regex(fromPlain.at(-1), /^validation accuracy 0\.\d{3}$/);
  t.deepEqual(fromGzipped, fromPlain);
});

const BAD_DATA = {
  'a missing file': [{ [LABELS]: undefined }, /has no train-labels-idx1-ubyte or train-labels-idx1-ubyte.gz/],
  'a cut file': [
    { [IMAGES]: FILES[IMAGES].subarray(0, 999) },
    /train-images.* should hold 200720 bytes, but holds 999/,
  ],
  'a cut gzip file': [{ [IMAGES]: gzipSync(FILES[IMAGES]).subarray(0, 999) }, /train-images.* truncated gzip/],
  'labels in place of images': [{ [IMAGES]: FILES[LABELS] }, /train-images.* is not an IDX file .*\[N, 28, 28\]/],
  'fewer labels than images': [{ [LABELS]: idxBytes([3], Buffer.alloc(3)) }, /256 train images and 3 labels/],
  'a label of 10': [{ [LABELS]: idxBytes([256], Buffer.alloc(256, 10)) }, /below 10, but include 10/],
  'less than one batch': [idxFiles(127), /at least 128 images/],
};

for (const [title, [change, message]] of Object.entries(BAD_DATA)) {
  cpuTest(`--data with ${title} is refused`, (t, device) =>
    assertRefused(t, device, ['--data', folderWith(t, { ...FILES, ...change })], message),
  );
}

cpuTest('bad options are refused', async (t, device) => {
  await assertRefused(t, device, ['--epochs', '0'], /--epochs takes a whole number above 0, not "0"/);
  await assertRefused(t, device, ['--resume'], /--resume needs --checkpoint/);
  await assertRefused(t, device, ['--epoch', '1'], /Unknown option '--epoch'/);
});

cpuTest('a checkpoint in a missing folder is refused before training', async (t, device) => {
  const { code, stdout, stderr } = await runExample(device, ['--checkpoint', `${checkpointPath(t)}/missing/run`]);
  t.deepEqual({ code, stdout }, { code: 1, stdout: '' });
  t.regex(stderr, /ENOENT.*missing/);
});

cpuTest('a checkpoint is not overwritten when --resume is left out', async (t, device) => {
  const path = checkpointPath(t);
  writeFileSync(path, 'precious');
  await assertRefused(t, device, ['--checkpoint', path], /exists; add --resume/);
});

cpuTest('--resume refuses a missing, damaged or foreign checkpoint', async (t, device) => {
  const path = checkpointPath(t);
  const args = ['--data', folderWith(t, FILES), '--checkpoint', path, '--resume'];
  await assertRefused(t, device, args, /ENOENT.*run.safetensors/);
  writeFileSync(path, 'cut');
  await assertRefused(t, device, args, /run.safetensors: it is empty or truncated/);
  for (const metadata of [{}, { step: '3' }]) {
    await ws.save(path, { other: ws.zeros([1], { device }) }, { metadata });
    await assertRefused(t, device, args, /is not a checkpoint of this example/);
  }
});
