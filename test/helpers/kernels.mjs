// What the tests of the training kernels share.
import * as ws from 'warpstep';
import { assertSame } from './assertions.mjs';
import { GAP_VALUE, planLayout } from './tensors.mjs';

/** The dtype that sums, losses and statistics have for inputs of `dtype`. */
export const wideOf = (dtype) => (dtype === 'float64' ? 'float64' : 'float32');

/** An element offset that keeps every dtype on a 16-byte boundary. */
export const ALIGNED = 16;

const margins = new WeakMap();

/** A dense tensor of row-major `values` with `offset` marked elements on each side. `order` is planLayout's. */
export function fenced(values, { shape = [values.length], dtype = 'float32', device, offset = ALIGNED, order }) {
  const layout = planLayout(shape, { offset, order });
  const storage = ws.full([layout.storageSize], GAP_VALUE, { dtype, device });
  const tensor = layout.viewOf(storage).write(Float64Array.from(values));
  margins.set(tensor, [storage.slice(0, 0, offset), storage.slice(0, layout.storageSize - offset)]);
  return tensor;
}

/** Nothing was written just outside these tensors, which came from `fenced`. */
export async function assertFencesIntact(t, tensors, label = '') {
  const reads = await Promise.all(tensors.flatMap((tensor) => margins.get(tensor)).map((side) => side.read('float64')));
  const found = reads.flatMap((side) => [...side]);
  assertSame(t, found, Array(found.length).fill(GAP_VALUE), `${label} around the tensors`);
}

/** Each tensor's bytes in hex, under the same keys, for comparing bit for bit. */
export async function bitsOf(tensors) {
  const read = async ([key, tensor]) => [key, Buffer.from(await tensor.bytes()).toString('hex')];
  return Object.fromEntries(await Promise.all(Object.entries(tensors).map(read)));
}

/** Compares two results of `bitsOf`, and names the keys that differ rather than print them. */
export function assertSameBits(t, actual, expected) {
  t.deepEqual(Object.keys(actual).sort(), Object.keys(expected).sort());
  t.deepEqual(
    Object.keys(expected).filter((key) => actual[key] !== expected[key]),
    [],
    'these tensors differ',
  );
}

/** How far `action` raises the device's memory use at its peak, scratch included. */
export async function peakBytesOf(device, action) {
  await ws.synchronize(device);
  ws.resetPeakMemory(device);
  const before = ws.memoryStats(device);
  await action();
  await ws.synchronize(device);
  const after = ws.memoryStats(device);
  return after.peakBytes - before.allocatedBytes + Math.max(0, after.scratchBytes - before.scratchBytes);
}

/** With this step, truncation (h²) and rounding (ε/h) both stay well under the tolerance for values near 1. */
const DIFFERENCE_STEP = 1e-5;
export const DIFFERENCE_TOLERANCE = { rtol: 1e-7, atol: 1e-8 };

/** Central differences of the async scalar function `lossAt` around `values`. */
export async function finiteDifferences(values, lossAt, step = DIFFERENCE_STEP) {
  const slopes = [];
  for (const [index, value] of values.entries()) {
    const above = await lossAt(values.with(index, value + step));
    const below = await lossAt(values.with(index, value - step));
    slopes.push((above - below) / (2 * step));
  }
  return slopes;
}
