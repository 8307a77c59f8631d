import * as ws from 'warpstep';
import { openScopes } from '../../dist/runtime/scope.js';
import { assertInvalid, assertRejects, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { cardBytes } from '../helpers/card-memory.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { readValues } from '../helpers/tensors.mjs';
import { allocatedBytes, BUSY_ROUNDS, bytesLeftBy, collectGarbage, keepBusy } from '../helpers/work.mjs';

deviceTest('memoryStats follows allocation, disposal and the peak', (t, device) => {
  ws.resetPeakMemory(device);
  const before = allocatedBytes(device);
  const [small, large] = [ws.empty([3], { dtype: 'float16', device }), ws.empty([1000], { device })];
  t.is(allocatedBytes(device), before + 4006);
  large.dispose();
  const stats = ws.memoryStats(device);
  t.like(stats, { allocatedBytes: before + 6, peakBytes: before + 4006 });
  t.true(stats.reservedBytes >= stats.allocatedBytes);
  small[Symbol.dispose]();
  ws.resetPeakMemory(device);
  t.like(ws.memoryStats(device), { allocatedBytes: before, peakBytes: before });
});

deviceTest('a view keeps the memory, however often the others are disposed', async (t, device) => {
  const x = ws.tensor([1, 2, 3], { device });
  const tail = x.slice(0, 1);
  const freed = [x, x, x].map((tensor) => bytesLeftBy(device, () => tensor.dispose()));
  t.deepEqual(freed, [0, 0, 0]);
  ws.full([3], 9, { device }).dispose();
  t.deepEqual(await readValues(tail), [2, 3]);
  const left = bytesLeftBy(device, () => tail.dispose());
  t.is(left, -12);
});

deviceTest('every use of a disposed tensor is refused, naming the op and the argument', async (t, device) => {
  const [gone, live] = [0, 1].map(() => ws.zeros([2, 2], { device }));
  gone.dispose();
  const methods = ['reshape', 'permute', 'transpose', 'slice', 'expand', 'view', 'conj', 'real', 'imag', 'copyFrom'];
  for (const method of [...methods, 'fill', 'write', 'to', 'read', 'readSync', 'item', 'bytes']) {
    await assertRejects(
      t,
      () => gone[method](),
      'ERR_DISPOSED',
      new RegExp(`^${method}: the tensor has been disposed`),
    );
  }
  assertThrows(t, () => gone.pointer, 'ERR_DISPOSED');
  assertThrows(t, () => live.copyFrom(gone), 'ERR_DISPOSED', /^copyFrom: source has/);
  assertThrows(t, () => ws.matmul(live, gone), 'ERR_DISPOSED', /^matmul: b has/);
  assertThrows(t, () => ws.add(live, 1, { out: gone }), 'ERR_DISPOSED', /^add: out has/);
  t.deepEqual([gone.shape, gone.isDisposed, live.isDisposed], [[2, 2], true, false]);
});

deviceTest('ops that stage awkward views leave only their result behind', (t, device) => {
  const turned = ws.zeros([8, 16], { device }).slice(1, 0, 16, 2).transpose();
  const work = () => {
    turned.copyFrom(turned.write(new Int8Array(64))).readSync('float64');
    ws.matmul(turned, turned, { out: turned });
    return ws.softmax(turned);
  };
  t.is(bytesLeftBy(device, work), 256);
});

deviceTest('scope disposes what it made and keeps what it returns, however nested', async (t, device) => {
  const outside = ws.tensor([1], { device });
  let temporary;
  const result = ws.scope(() => {
    temporary = ws.add(outside, 1);
    const nest = { list: [[ws.add(temporary, 1)]], view: temporary.reshape([]), label: 'x', nothing: null };
    return Object.assign(nest, { self: nest });
  });
  t.deepEqual([temporary.isDisposed, outside.isDisposed], [true, false]);
  t.deepEqual([await result.list[0][0].item(), await result.view.item()], [3, 2]);
});

deviceTest('what an inner scope returns belongs to the outer one', (t, device) => {
  const nested = () =>
    ws.scope(() => {
      const inner = ws.scope(() => ws.mul(ws.zeros([10], { device }), 2));
      t.false(inner.isDisposed);
    });
  t.is(bytesLeftBy(device, nested), 0);
});

deviceTest('a long scope lets go of what was disposed in it, and still frees the rest', (t, device) => {
  const loop = () => {
    for (let round = 0; round < 10_000; round++) {
      const x = ws.empty([1], { device });
      if (round % 10 !== 0) x.dispose();
    }
    t.true(openScopes().at(-1).length <= 4096);
  };
  t.is(
    bytesLeftBy(device, () => ws.scope(loop)),
    0,
  );
});

deviceTest('an exception in a scope passes through and frees everything', (t, device) => {
  const failure = new Error('mine');
  const failing = () => {
    ws.zeros([10], { device });
    throw failure;
  };
  const left = bytesLeftBy(device, () => t.throws(() => ws.scope(failing), { is: failure }));
  t.is(left, 0);
  const later = ws.zeros([1], { device });
  t.is(ws.scope(Math.max), -Infinity);
  t.false(later.isDisposed);
});

deviceTest('scope, withStream and capture refuse a function that returns a promise', (t, device) => {
  const stream = new ws.Stream(device);
  for (const run of [ws.scope, (fn) => ws.withStream(stream, fn), (fn) => ws.Graph.capture(fn, device)]) {
    assertInvalid(t, () => run(async () => t.fail('an async function must not even start')), /synchronous/);
    assertInvalid(t, () => run(() => Promise.reject(new Error('must not go unhandled'))), /synchronous/);
    assertInvalid(t, () => run('work'), /expected fn to be a function, got 'work'/);
  }
});

deviceTest('the garbage collector frees dropped tensors, but not one that a view still needs', async (t, device) => {
  await collectGarbage();
  const before = allocatedBytes(device);
  const view = (() => {
    for (let count = 0; count < 20; count++) ws.zeros([1000], { device });
    return ws.full([100], 4, { device }).slice(0, -1);
  })();
  await collectGarbage();
  t.is(allocatedBytes(device), before + 400);
  t.is(await view.item(), 4);
});

deviceTest('a disposed tensor that is kept does not hold what a forgotten view shares', async (t, device) => {
  await collectGarbage();
  const before = allocatedBytes(device);
  const x = ws.zeros([10, 100], { device });
  (() => x.transpose())();
  x.dispose();
  await collectGarbage();
  t.is(allocatedBytes(device), before);
  t.deepEqual([x.shape, x.dtype, x.device], [[10, 100], 'float32', device]);
});

deviceTest('a tensor may be disposed with work queued on it, on any stream', async (t, device) => {
  const size = 10_000;
  for (const stream of [ws.currentStream(device), new ws.Stream(device)]) {
    const x = ws.full([size], 1, { device });
    const [reading] = ws.withStream(stream, () => [ws.add(x, keepBusy(device)).read()]);
    x.dispose();
    for (let count = 0; count < 4; count++) ws.full([size], -1, { device });
    assertSame(t, await reading, Array(size).fill(BUSY_ROUNDS + 1));
  }
});

deviceTest('memory that a busy stream has yet to write is not handed to another stream', async (t, device) => {
  const [size, side] = [10_000, new ws.Stream(device)];
  await ws.synchronize(device);
  ws.withStream(side, () => ws.scope(() => void ws.empty([size], { device }).copyFrom(keepBusy(device))));
  const fresh = [0, 1, 2].map(() => ws.full([size], -1, { device }));
  await ws.synchronize(device);
  for (const x of fresh) assertSame(t, await x.read(), Array(size).fill(-1));
});

deviceTest('tensors, streams and graphs may be dropped with work queued on them', async (t, device) => {
  const total = ws.zeros([1], { device });
  const queueAndDrop = () =>
    ws.withStream(new ws.Stream(device), () => {
      const done = keepBusy(device, { scale: 4 });
      ws.Graph.capture(() => ws.add(total, ws.mul(done, 2), { out: total }), device).replay();
    });
  queueAndDrop();
  await collectGarbage();
  await ws.synchronize(device);
  t.is(await total.item(), 2 * BUSY_ROUNDS);
});

deviceTest('out of memory gives the bytes asked for and in use, and work goes on', async (t, device) => {
  const held = ws.full([1000], 2, { device });
  const huge = held.slice(0, 0, 1).expand([2 ** 42]);
  const message = new RegExp(`asked for ${2 ** 44} bytes with (\\d+) bytes in use`);
  for (const attempt of [() => ws.zeros([2 ** 42], { device }), () => huge.to(), () => ws.add(huge, 1)]) {
    const left = bytesLeftBy(device, () => {
      const error = assertThrows(t, attempt, 'ERR_OUT_OF_MEMORY', message);
      t.true(Number(message.exec(error.message)[1]) >= allocatedBytes(device));
    });
    t.is(left, 0);
  }
  assertThrows(t, () => ws.empty([2 ** 42], { pinned: true }), 'ERR_OUT_OF_MEMORY', message);
  assertThrows(t, () => ws.Graph.capture(() => huge.to(), device), 'ERR_OUT_OF_MEMORY', message);
  t.is(await ws.sum(held).item(), 2000);
});

gpuTest(
  'a request that fits the card but not its free memory takes none of it, and work goes on',
  async (t, device) => {
    const result = keepBusy(device);
    const { reservedBytes } = ws.memoryStats(device);
    const bytes = cardBytes(device);
    const message = RegExp(`asked for ${bytes} bytes with \\d+ bytes in use; the card has \\d+ of ${bytes} bytes free`);
    assertThrows(t, () => ws.empty([bytes], { dtype: 'uint8', device }), 'ERR_OUT_OF_MEMORY', message);
    t.true(ws.memoryStats(device).reservedBytes <= reservedBytes);
    t.is(await ws.add(result, keepBusy(device)).item(), 2 * BUSY_ROUNDS);
  },
);
