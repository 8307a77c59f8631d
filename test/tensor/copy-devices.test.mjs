import * as ws from 'warpstep';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { assertSameBytes, checkCopy } from '../helpers/copies.mjs';
import { gpuTest } from '../helpers/devices.mjs';
import { BUSY_ROUNDS, keepBusy } from '../helpers/work.mjs';
import { DTYPES } from '../reference/cast.mjs';

const SIZE = 10_001;
const FINISHED = Array(SIZE).fill(BUSY_ROUNDS);

for (const pinned of [false, true]) {
  const memory = pinned ? 'pinned memory' : 'ordinary memory';
  const host = { device: 'cpu', pinned };

  gpuTest(`${memory} copies both ways with any dtype, layout and broadcast`, async (t, gpu) => {
    const cases = [
      ...DTYPES.map((dtype) => ({ shape: [1031], from: { dtype }, to: { dtype } })),
      ...DTYPES.map((dtype) => ({ shape: [5, 7], from: { dtype }, to: { dtype: 'float16', step: 2 } })),
      { shape: [] },
      { shape: [0, 3] },
      { shape: [4099], from: { offset: 1 }, to: { offset: 3 } },
      { shape: [65, 33], from: { order: [1, 0] } },
      { shape: [65, 33], to: { order: [1, 0] } },
      { shape: [65, 33], from: { order: [1, 0] }, to: { order: [1, 0] } },
      { shape: [65, 33], from: { padding: 3 }, to: { padding: 5 } },
      { shape: [65, 33], from: { shape: [65, 1], step: 2 } },
      { shape: [65, 33], from: { shape: [] } },
    ];
    for (const { shape, from, to } of cases) {
      await checkCopy(t, { shape, device: gpu, from: { ...from, ...host }, to });
      await checkCopy(t, { shape, device: gpu, from, to: { ...to, ...host } });
    }
  });

  gpuTest(`${memory} of over 64 MiB makes the round trip`, async (t, gpu) => {
    const data = new Int32Array(17 * 2 ** 20 + 3).map((_, index) => index);
    const onGpu = ws.tensor(data, host).to({ device: gpu });
    const bytes = new Uint8Array(data.buffer);
    assertSameBytes(t, await onGpu.bytes(), bytes, 'on the GPU');
    assertSameBytes(t, await onGpu.to(host).bytes(), bytes, 'back on the CPU');
    assertSameBytes(t, new Uint8Array(onGpu.readSync().buffer), bytes, 'through readSync');
  });

  gpuTest(`a chain cpu → gpu → cpu through ${memory} waits for a busy CPU stream`, async (t, gpu) => {
    let x = ws.zeros([SIZE], host).copyFrom(keepBusy('cpu'));
    for (let lap = 0; lap < 5; lap++) {
      x = ws.scope(() => ws.add(x.to({ device: gpu }), 1).to(host));
      ws.mul(x, 2, { out: x });
    }
    assertSame(t, await x.read(), Array(SIZE).fill(32 * BUSY_ROUNDS + 62));
  });

  gpuTest(`CPU work on ${memory} waits for a copy from a busy GPU`, async (t, gpu) => {
    const x = ws.zeros([SIZE], host);
    x.copyFrom(ws.zeros([SIZE], { device: gpu }).copyFrom(keepBusy(gpu)));
    assertSame(t, await ws.mul(x, 1).read(), FINISHED);
  });

  gpuTest(`${memory} may be overwritten or disposed while a busy GPU has yet to fetch it`, async (t, gpu) => {
    const [written, disposed] = [0, 1].map(() => ws.full([SIZE], BUSY_ROUNDS, host));
    await ws.synchronize('cpu');
    keepBusy(gpu).dispose();
    const copies = [written.to({ device: gpu }), disposed.to({ device: gpu })];
    written.write(new Float32Array(SIZE));
    disposed.dispose();
    ws.tensor(new Float32Array(SIZE), host);
    for (const copy of copies) assertSame(t, await copy.read(), FINISHED);
  });

  gpuTest(`GPU memory may be overwritten while a busy CPU holds up its copy to ${memory}`, async (t, gpu) => {
    const x = ws.full([SIZE], BUSY_ROUNDS, { device: gpu });
    keepBusy('cpu').dispose();
    const copy = x.to(host);
    x.fill(0).dispose();
    assertSame(t, await copy.read(), FINISHED);
  });
}

gpuTest('only copy takes tensors on two devices', (t, gpu) => {
  const [there, here] = [gpu, 'cpu'].map((device) => ws.zeros([2, 2], { device }));
  assertInvalid(t, () => ws.add(there, here), /add: expected the device of b to be cuda:\d+, got 'cpu'/);
  assertInvalid(t, () => ws.matmul(here, there), /matmul: expected the device of b to be cpu/);
  assertInvalid(t, () => ws.relu(there, { out: here }), /relu: expected the device of out/);
  assertInvalid(t, () => ws.zeros([1], { device: gpu, pinned: true }), /pinned tensor to be 'cpu'/);
});

gpuTest('in a run of uploads, one that follows new work on the CPU waits for it', async (t, device) => {
  const staged = ws.full([1], 1, { pinned: true });
  const targets = [0, 1, 2, 3].map(() => ws.zeros([1], { device }));
  targets[0].copyFrom(staged);
  targets[1].copyFrom(staged);
  keepBusy('cpu').dispose();
  staged.fill(2);
  targets[2].copyFrom(staged);
  targets[3].copyFrom(staged);
  staged.fill(3);
  t.deepEqual(await Promise.all(targets.map((target) => target.item())), [1, 1, 2, 2]);
});
