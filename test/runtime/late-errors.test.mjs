// Faults found on the device. An index out of range stands for them all.
import { mock } from 'node:test';
import * as ws from 'warpstep';
import { native } from '../../dist/runtime/addon.js';
import { assertRejects, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { keepBusy } from '../helpers/work.mjs';

const indexTensor = (index, device) => ws.tensor([index], { dtype: 'int32', device });
const queueFault = (device, index = 5) => ws.indexSelect(ws.zeros([2], { device }), indexTensor(index, device));
const assertFault = (t, action, index = 5) => assertRejects(t, action, 'ERR_INVALID_ARGUMENT', RegExp(`got ${index} `));

deviceTest('the next wait of any kind throws the fault, once', async (t, device) => {
  const unrelated = ws.full([1], 3, { device });
  for (const wait of [
    () => unrelated.read(),
    () => unrelated.readSync(),
    () => unrelated.item(),
    () => unrelated.bytes(),
    () => ws.synchronize(device),
    () => ws.currentStream(device).synchronize(),
  ]) {
    queueFault(device);
    await assertFault(t, wait);
    t.is(await unrelated.item(), 3);
  }
});

deviceTest('of several faults the first is thrown, and the work after it still runs', async (t, device) => {
  queueFault(device, 7);
  queueFault(device, 8);
  const later = ws.full([1], 3, { device });
  await assertFault(t, later.item(), 7);
  t.is(await later.item(), 3);
});

deviceTest('of pending reads, only the first one after the fault rejects', async (t, device) => {
  const x = ws.zeros([1], { device });
  keepBusy(device).dispose();
  const before = x.read();
  queueFault(device);
  const outcomes = await Promise.allSettled([before, x.read(), x.read()]);
  const statuses = outcomes.map(({ status }) => status);
  t.deepEqual(statuses, ['fulfilled', 'rejected', 'fulfilled']);
});

deviceTest('a fault on a stream that is gone is still thrown', async (t, device) => {
  const side = new ws.Stream(device);
  ws.withStream(side, () => queueFault(device));
  side.dispose();
  await assertFault(t, ws.synchronize(device));
});

deviceTest('each replay of a graph finds its own faults', async (t, device) => {
  const [table, index] = [ws.tensor([10, 11], { device }), indexTensor(9, device)];
  const graph = ws.Graph.capture(() => ws.indexSelect(table, index), device);
  await ws.synchronize(device);
  for (const bad of [5, 6]) {
    index.fill(bad);
    graph.replay();
    await assertFault(t, graph.result.item(), bad);
    index.fill(1);
    graph.replay();
    t.is(await graph.result.item(), 11);
  }
});

deviceTest("a replay's fault does not fail a read or a save that was queued before it", async (t, device) => {
  const [x, index] = [ws.zeros([2], { device }), indexTensor(5, device)];
  const graph = ws.Graph.capture(() => ws.indexSelect(x, index), device);
  keepBusy(device).dispose();
  const earlier = [x.read(), ws.save(checkpointPath(t), { x })];
  graph.replay();
  await t.notThrowsAsync(Promise.all(earlier));
  await assertFault(t, ws.synchronize(device));
});

deviceTest('a call that fails between two reads leaves no rejection unhandled', async (t, device) => {
  const optimizer = new ws.FusedAdam([{ value: ws.zeros([1], { device }), grad: ws.zeros([1], { device }) }]);
  const { mock: downloads } = mock.method(native, 'download');
  t.teardown(() => downloads.restore());
  downloads.mockImplementationOnce(() => {
    throw new ws.WarpstepError('ERR_OUT_OF_MEMORY', 'no room for the second read');
  }, 1);
  queueFault(device);
  assertThrows(t, () => optimizer.stats(), 'ERR_OUT_OF_MEMORY');
  await assertFault(t, downloads.calls[0].result);
  t.like(await optimizer.stats(), { steps: 0 });
});

gpuTest('a fault belongs to its device', async (t, gpu) => {
  queueFault(gpu);
  t.is(await ws.full([1], 3, { device: 'cpu' }).item(), 3);
  await assertFault(t, ws.synchronize(gpu));
});

deviceTest('synchronize takes the faults of every stream, so that a save after it is written', async (t, device) => {
  const group = await ws.initProcessGroup({ worldSize: 1, device });
  t.teardown(() => group.close());
  const [logits, labels] = [ws.zeros([64, 2], { device }), ws.full([64], 5, { dtype: 'int32', device })];
  const path = checkpointPath(t);
  for (let round = 0; round < 10; round++) {
    ws.withStream(group.stream, () => ws.softmaxFocalLoss(logits, labels).dispose());
    for (let step = 0; step < 100; step++) ws.softmaxFocalLoss(logits, labels).dispose();
    await assertRejects(t, ws.synchronize(device), 'ERR_INVALID_LABEL');
    await ws.save(path, { round: ws.full([], round, { device }) });
    t.is(await (await ws.load(path, { device })).tensors.round.item(), round);
  }
});

gpuTest('with no device named, synchronize takes the faults of all of them', async (t, gpu) => {
  queueFault(gpu, 6);
  queueFault('cpu', 7);
  const { message } = await assertFault(t, ws.synchronize(), 6);
  t.regex(message, /got 7 /);
  await t.notThrowsAsync(ws.save(checkpointPath(t), { x: ws.zeros([1], { device: gpu }) }));
});
