import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import {
  chmodSync,
  lstatSync,
  mkdirSync,
  readdirSync,
  statSync,
  symlinkSync,
  utimesSync,
  writeFileSync,
} from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { Worker } from 'node:worker_threads';
import * as ws from 'warpstep';
import { assertRejects } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest, gpuTest } from '../helpers/devices.mjs';
import { checkpointPath, temporaryFolder } from '../helpers/files.mjs';
import { Random } from '../helpers/random.mjs';

const fixture = (name) => fileURLToPath(new URL(`../fixtures/checkpoint/${name}`, import.meta.url));
const saveValue = (path, value, device, size = 1) => ws.save(path, { value: ws.full([size], value, { device }) });
const loadValue = async (path) => (await ws.load(path, { device: 'cpu' })).tensors.value.slice(0, -1).item();
const assertAlone = (t, path) => t.deepEqual(readdirSync(dirname(path)), [basename(path)]);

async function killWhileSaving(t, device, kills, seed) {
  const [path, random] = [checkpointPath(t), new Random(seed)];
  const zeros = ws.zeros([1], { device: 'cpu' });
  await ws.save(path, { first: zeros, second: zeros }, { metadata: { generation: '0' } });
  let interrupted = 0;
  for (let kill = 0; kill < kills; kill++) {
    const child = spawn(process.execPath, [fixture('save-forever.mjs'), path, device], {
      stdio: ['ignore', 'pipe', 'inherit'],
    });
    const exit = once(child, 'exit');
    await Promise.race([once(child.stdout, 'data'), exit]);
    await sleep(random.uniform(0, 50));
    child.kill('SIGKILL');
    t.deepEqual(await exit, [null, 'SIGKILL']);
    if (readdirSync(dirname(path)).length > 1) interrupted++;

    const { tensors, metadata } = await ws.load(path, { device: 'cpu' });
    for (const tensor of [tensors.first, tensors.second]) {
      t.true((await tensor.read()).every((value) => value === Number(metadata.generation)));
      tensor.dispose();
    }
  }
  // The next save clears away what the killed ones left.
  await saveValue(path, 1, device);
  assertAlone(t, path);
  return interrupted;
}

cpuTest('100 kills at random moments of saving always leave one whole generation', async (t, device) => {
  const interrupted = await Promise.all([1, 2, 3, 4].map((seed) => killWhileSaving(t, device, 25, seed)));
  t.true(Math.max(...interrupted) > 0, 'some kills should land inside a save');
});

gpuTest('a kill while saving from a GPU leaves one whole generation', async (t, device) => {
  await killWhileSaving(t, device, 2, 1);
});

deviceTest('running out of room rejects, keeps the previous file and leaves nothing else', async (t, device) => {
  const [path, otherPath] = [checkpointPath(t), checkpointPath(t)];
  await saveValue(path, 1, device);
  // 16 or 32 MiB, by the shell's block size.
  const limited = ['-c', 'ulimit -f 32768 && exec "$@"', 'sh', process.execPath, fixture('save-too-much.mjs')];
  const { stdout } = await promisify(execFile)('sh', [...limited, path, otherPath, device]);
  t.deepEqual(JSON.parse(stdout), { code: 'EFBIG', path });
  t.deepEqual([await loadValue(path), await loadValue(otherPath)], [1, 2]);
  assertAlone(t, path);
});

deviceTest('a fault waiting on the device fails the save, and keeps the previous file', async (t, device) => {
  const path = checkpointPath(t);
  await saveValue(path, 1, device);
  ws.softmaxFocalLoss(ws.zeros([1, 2], { device }), ws.tensor([5], { dtype: 'int32', device }));
  await assertRejects(t, saveValue(path, 2, device), 'ERR_INVALID_LABEL');
  t.is(await loadValue(path), 1);
  assertAlone(t, path);
  await saveValue(path, 3, device);
  t.is(await loadValue(path), 3);
});

deviceTest('saves to one path that are under way together land in the order of their calls', async (t, device) => {
  const path = checkpointPath(t);
  // The earlier ones are larger, so they would finish last.
  await Promise.all([2 ** 22, 2 ** 18, 2 ** 10, 1].map((size, index) => saveValue(path, index, device, size)));
  t.is(await loadValue(path), 3);
  assertAlone(t, path);
});

deviceTest('saves to different paths do not mix', async (t, device) => {
  const folder = temporaryFolder(t);
  const values = [0, 1, 2, 3, 4, 5, 6, 7];
  await Promise.all(values.map((value) => saveValue(join(folder, `${value}`), value, device, 100_000)));
  t.deepEqual(await Promise.all(values.map((value) => loadValue(join(folder, `${value}`)))), values);
});

cpuTest('a save goes through symbolic links, even to a file that is not there yet', async (t, device) => {
  const folder = temporaryFolder(t);
  const [latest, middle, target] = ['latest', 'runs/link', 'runs/file'].map((name) => join(folder, name));
  mkdirSync(dirname(target));
  symlinkSync('runs/link', latest);
  symlinkSync('file', middle);
  for (const value of [1, 2]) {
    await saveValue(latest, value, device);
    t.is(await loadValue(target), value);
    t.true(lstatSync(latest).isSymbolicLink() && lstatSync(middle).isSymbolicLink());
  }
  symlinkSync('loop', join(folder, 'loop'));
  await t.throwsAsync(saveValue(join(folder, 'loop'), 1, device), { code: 'ELOOP' });
});

cpuTest('a replaced file keeps its permissions, whatever its name', async (t, device) => {
  const path = join(temporaryFolder(t), `a b $(c) 重 ${'x'.repeat(235)}`);
  await saveValue(path, 1, device);
  chmodSync(path, 0o640);
  await saveValue(path, 2, device);
  t.is(statSync(path).mode & 0o777, 0o640);
  t.is(await loadValue(path), 2);
});

cpuTest('a path means what it means to the system, also with .. after a link', async (t, device) => {
  const folder = temporaryFolder(t);
  mkdirSync(join(folder, 'runs', 'second'), { recursive: true });
  symlinkSync(join('runs', 'second'), join(folder, 'latest'));
  await saveValue(join(folder, 'best'), 1, device);
  await saveValue(`${folder}/latest/../best`, 2, device);
  t.deepEqual([await loadValue(join(folder, 'best')), await loadValue(join(folder, 'runs', 'best'))], [1, 2]);
  await assertRejects(t, () => saveValue(`${folder}/new/`, 1, device), 'ERR_INVALID_ARGUMENT', /regular file/);
});

cpuTest('what a killed process with the same pid left behind is removed', async (t, device) => {
  const path = checkpointPath(t);
  const saving = saveValue(path, 1, device);
  const [partial] = readdirSync(dirname(path));
  await saving;
  writeFileSync(join(dirname(path), partial.replace(/(-\d+)\.\d+-/, '$1.1-')), '');
  await saveValue(path, 2, device);
  assertAlone(t, path);
});

cpuTest("another host's partial file is removed once it has lain still for an hour", async (t, device) => {
  const path = checkpointPath(t);
  const saving = saveValue(path, 1, device);
  const foreign = readdirSync(dirname(path))[0].replace(/-\w{12}(-\d+\.)/, '-anotherhost$1');
  await saving;
  writeFileSync(join(dirname(path), foreign), '');
  await saveValue(path, 2, device);
  t.true(readdirSync(dirname(path)).includes(foreign));
  const longAgo = new Date(Date.now() - 3_700_000);
  utimesSync(join(dirname(path), foreign), longAgo, longAgo);
  await saveValue(path, 3, device);
  assertAlone(t, path);
});

deviceTest('a worker that is terminated in a save leaves the old file, and nothing else', async (t, device) => {
  const path = checkpointPath(t);
  await saveValue(path, 1, device);
  const worker = new Worker(fixture('stall-in-save.mjs'), { workerData: { path, device } });
  await once(worker, 'message');
  t.is(readdirSync(dirname(path)).length, 2);
  await worker.terminate();
  assertAlone(t, path);
  t.is(await loadValue(path), 1);
});
