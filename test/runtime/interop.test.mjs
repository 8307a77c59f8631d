// warpstep's own tensors and streams play the other library.
import * as ws from 'warpstep';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { readValues } from '../helpers/tensors.mjs';
import { BUSY_ROUNDS, bytesLeftBy, collectGarbage, keepBusy } from '../helpers/work.mjs';
import test from '../helpers/test.mjs';

const alias = (owner, options) =>
  ws.fromPointer(owner.pointer, { dtype: owner.dtype, shape: owner.shape, owner, ...options });

deviceTest('pointer is the address of a view’s first element', (t, device) => {
  const x = ws.zeros([4, 6], { dtype: 'float16', device });
  t.is(x.pointer % 16n, 0n);
  t.is(x.slice(0, 1).slice(1, 2).transpose().pointer - x.pointer, 16n);
});

gpuTest('fromPointer views the memory, with strides, for reading and writing', async (t, device) => {
  const x = ws.tensor([1, 2, 3, 4, 5, 6], { device });
  const turned = alias(x, { shape: [3, 2], strides: [1, 3] });
  t.deepEqual([turned.device, turned.pointer], [device, x.pointer]);
  t.deepEqual(await readValues(turned), [1, 4, 2, 5, 3, 6]);
  turned.slice(1, 1).fill(0);
  t.deepEqual(await readValues(x), [1, 2, 3, 0, 0, 0]);
});

gpuTest('foreign memory is neither counted nor freed', async (t, device) => {
  const x = ws.tensor([1, 2], { device });
  const counted = bytesLeftBy(device, () => t.is(alias(x).size, 2));
  t.is(counted, 0);
  alias(x).dispose();
  ws.zeros([2], { device });
  t.deepEqual(await readValues(x), [1, 2]);
});

gpuTest('overlap is seen through a foreign pointer', async (t, device) => {
  const values = new Int32Array(300_000).map((_, index) => index);
  const x = ws.tensor(values, { device });
  alias(x.slice(0, 1)).copyFrom(x.slice(0, 0, -1));
  assertSame(t, await x.read(), values.copyWithin(1, 0));
});

gpuTest('the owner lives as long as the view and no longer', async (t, device) => {
  const wrap = () => {
    const owner = ws.full([1], 4, { device });
    return { view: alias(owner), owner: new WeakRef(owner) };
  };
  const { view, owner } = wrap();
  const ownerIsAlive = async () => {
    await ws.synchronize(device);
    await collectGarbage();
    return owner.deref() !== undefined;
  };
  t.true(await ownerIsAlive());
  t.is(await view.item(), 4);
  view.dispose();
  // The owner is let go by a callback of the stream, which may arrive after the synchronize.
  let alive = true;
  for (let attempt = 0; alive && attempt < 20; attempt++) alive = await ownerIsAlive();
  t.false(alive);
});

gpuTest('fromHandle queues on the same CUDA stream, and disposing it leaves that stream alone', async (t, device) => {
  const [own, result] = [new ws.Stream(device), ws.zeros([1], { device })];
  const borrowed = ws.Stream.fromHandle(own.handle, device);
  t.not(own.handle, ws.currentStream(device).handle);
  t.deepEqual([borrowed.handle, borrowed.device], [own.handle, device]);
  ws.withStream(own, () => result.copyFrom(keepBusy(device)));
  ws.withStream(borrowed, () => ws.mul(result, 2, { out: result }));
  borrowed.dispose();
  ws.withStream(own, () => ws.add(result, 1, { out: result }));
  await own.synchronize();
  t.is(await result.item(), 2 * BUSY_ROUNDS + 1);
});

gpuTest('handle 0 is CUDA’s default stream', async (t, device) => {
  const stream = ws.Stream.fromHandle(0n, device);
  const result = ws.withStream(stream, () => ws.sum(ws.full([100], 2, { device })));
  await stream.synchronize();
  stream.dispose();
  t.is(await result.item(), 200);
});

test('what cannot be a CUDA pointer or stream is refused', (t) => {
  const [onHost, options] = [ws.zeros([4], { device: 'cpu' }), { dtype: 'float32', shape: [4] }];
  assertInvalid(t, () => alias(onHost), /^fromPointer: expected pointer to address GPU memory/);
  assertInvalid(t, () => ws.fromPointer(0n, options), /GPU memory, got 0x0/);
  assertInvalid(t, () => ws.fromPointer(4096, options), /a bigint address/);
  assertInvalid(t, () => ws.fromPointer(onHost.pointer + 2n, options), /a multiple of 4/);
  assertInvalid(t, () => alias(onHost, { strides: [-1] }), /strides/);
  assertInvalid(t, () => alias(onHost, { strides: [1, 1] }), /strides to be 1 integers/);
  assertInvalid(t, () => ws.Stream.fromHandle(1), /handle to be a cudaStream_t as a bigint, got 1/);
  assertInvalid(t, () => ws.Stream.fromHandle(0n, 'cpu'), /device to be a GPU/);
});
