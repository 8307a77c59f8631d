// Data whose rows are of several kinds, or that has lost its memory.
import * as ws from 'warpstep';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';

deviceTest("rows that do not fit the first row's dtype are refused, unless a dtype is given", async (t, device) => {
  for (const [data, message] of [
    [[Uint8Array.of(1, 2), [0.5, 300]], /fit uint8.*got 0\.5/],
    [[Uint8Array.of(1, 2), [3, 300]], /fit uint8.*got 300/],
    [[Int8Array.of(1), Uint8Array.of(200)], /fit int8.*got 200/],
    [[Int16Array.of(1), Uint16Array.of(40000)], /fit int16.*got 40000/],
    [[[Int32Array.of(1)], [[NaN]]], /fit int32.*got NaN/],
    [[Uint32Array.of(1), [1e30]], /fit int64.*got 1e\+30/],
    [[Float32Array.of(1), Float64Array.of(0.1)], /fit float32.*got 0\.1/],
    [[[1], Int32Array.of(2 ** 24 + 1)], /fit float32.*got 16777217/],
  ]) {
    assertInvalid(t, () => ws.tensor(data, { device }), message);
    const values = data.flat().flatMap((row) => (typeof row === 'number' ? row : [...row]));
    assertSame(t, await ws.tensor(data, { device, dtype: 'float64' }).read(), values);
  }
});

deviceTest("rows that fit the first row's dtype keep it", async (t, device) => {
  for (const [data, dtype, values] of [
    [[Uint8Array.of(1, 2), [255, -0]], 'uint8', [1, 2, 255, 0]],
    [[Float32Array.of(1, 2), [0.1, NaN]], 'float32', [1, 2, Math.fround(0.1), NaN]],
    [[[0.5, 300], Float64Array.of(NaN, 2)], 'float32', [0.5, 300, NaN, 2]],
  ]) {
    const x = ws.tensor(data, { device });
    t.is(x.dtype, dtype);
    assertSame(t, await x.read(), values);
  }
});

deviceTest('an array that has lost its memory is refused, while an empty one is not', (t, device) => {
  const detached = [Float32Array.of(1, 2), Uint16Array.of(1, 2)];
  for (const { buffer } of detached) structuredClone(buffer, { transfer: [buffer] });
  const shrunk = new Int32Array(new ArrayBuffer(8, { maxByteLength: 8 }), 0, 2);
  shrunk.buffer.resize(4);
  for (const array of [...detached, shrunk]) {
    for (const data of [array, [array, array], [[], array]])
      assertInvalid(t, () => ws.tensor(data, { device }), /detached/);
    assertInvalid(t, () => ws.zeros([0], { device }).write(array), /detached/);
  }
  t.deepEqual(ws.tensor(new Float32Array(0), { device }).shape, [0]);
});
