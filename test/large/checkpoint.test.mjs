import { statSync } from 'node:fs';
import * as ws from 'warpstep';
import { cpuTest, largeGpuTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { peakBytesOf } from '../helpers/kernels.mjs';
import { periodic } from '../helpers/periodic.mjs';
import test from '../helpers/test.mjs';

const TITLE = 'a tensor over 4 GiB is saved and loaded through bounded memory';
const BLOCK = Array.from({ length: 100_003 }, (_, i) => i);
const SLAB = 50 * BLOCK.length;
const SIZE = 220 * SLAB;
const BYTES = 4 * SIZE;
/** Some pieces of 32 MiB on their way. */
const MOST_EXTRA_BYTES = 384 * 2 ** 20;

/** `action` takes little memory on the device or the host, beyond the `keptBytes` that it leaves on the device. */
async function assertBounded(t, device, keptBytes, action) {
  await ws.synchronize(device);
  const before = process.memoryUsage.rss();
  let resident = before;
  const sample = () => (resident = Math.max(resident, process.memoryUsage.rss()));
  const timer = setInterval(sample, 5);
  const onDevice = (await peakBytesOf(device, action).finally(() => clearInterval(timer))) - keptBytes;
  const onHost = sample() - before - (device === 'cpu' ? keptBytes : 0);
  t.true(Math.max(onDevice, onHost) < MOST_EXTRA_BYTES, `${onDevice} extra bytes on ${device}, ${onHost} resident`);
}

async function check(t, device) {
  const path = checkpointPath(t);
  const huge = periodic(BLOCK, [SIZE], { device });
  // Being narrower, it is stored after the other, at an offset past 2^32.
  const after = ws.tensor([1, 2, 3], { dtype: 'uint8', device });
  await assertBounded(t, device, 0, () => ws.save(path, { huge, after }));
  huge.fill(-1).dispose();
  t.true(statSync(path).size > BYTES && BYTES > 2 ** 32);

  let tensors;
  await assertBounded(t, device, BYTES, async () => ({ tensors } = await ws.load(path, { device })));
  t.teardown(() => tensors.huge.dispose());
  t.deepEqual(tensors.huge.shape, [SIZE]);
  const expected = Buffer.alloc(4 * SLAB, new Uint8Array(Float32Array.from(BLOCK).buffer));
  for (let start = 0; start < SIZE; start += SLAB) {
    const slab = tensors.huge.slice(0, start, start + SLAB);
    t.true(expected.equals(await slab.bytes()), `from element ${start}`);
    slab.dispose();
  }
  t.deepEqual([...(await tensors.after.read())], [1, 2, 3]);
}

if (process.env.WARPSTEP_LARGE_TESTS === '1') cpuTest(TITLE, check);
else test.skip(`${TITLE} [cpu, WARPSTEP_LARGE_TESTS=1]`, check);
largeGpuTest(TITLE, check);
