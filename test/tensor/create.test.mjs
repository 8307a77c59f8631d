import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { assertSameBytes } from '../helpers/copies.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { GAP_VALUE, planLayout, readValues } from '../helpers/tensors.mjs';
import { bytesPerElement, castValue, DTYPES, encodeValues, epsilon, FLOAT_DTYPES } from '../reference/cast.mjs';
import { positionsOf } from '../reference/layout.mjs';
import test from '../helpers/test.mjs';

const describe = ({ shape, strides, size, dtype, device }) => ({ shape, strides, size, dtype, device });

deviceTest('nested arrays give a row-major float32 tensor', async (t, device) => {
  const x = ws.tensor([[[1, 2, 3]], [[4, 5, 6]]], { device });
  t.deepEqual(describe(x), { shape: [2, 1, 3], strides: [3, 3, 1], size: 6, dtype: 'float32', device });
  t.deepEqual(await x.read(), Float32Array.of(1, 2, 3, 4, 5, 6));
});

deviceTest('a number gives a tensor of no dims', async (t, device) => {
  const x = ws.tensor(2.5, { device });
  t.deepEqual(describe(x), { shape: [], strides: [], size: 1, dtype: 'float32', device });
  t.is(await x.item(), 2.5);
});

deviceTest('the data picks a dtype that holds it', async (t, device) => {
  for (const [data, dtype, expected = data] of [
    [Float64Array.of(0.1, -0), 'float64'],
    [Float32Array.of(0.1, NaN), 'float32'],
    [BigInt64Array.of(2n ** 63n - 1n, -(2n ** 63n)), 'int64'],
    [Int32Array.of(2 ** 31 - 1, -(2 ** 31)), 'int32'],
    [Int16Array.of(32767, -32768), 'int16'],
    [Int8Array.of(127, -128), 'int8'],
    [Uint8Array.of(0, 255), 'uint8'],
    [Uint8ClampedArray.of(0, 255), 'uint8', Uint8Array.of(0, 255)],
    [Buffer.from([1, 2]), 'uint8', Uint8Array.of(1, 2)],
    [Uint16Array.of(65535), 'int32', Int32Array.of(65535)],
    [Uint32Array.of(2 ** 32 - 1), 'int64', BigInt64Array.of(2n ** 32n - 1n)],
    [[2n ** 60n + 1n, 3], 'int64', BigInt64Array.of(2n ** 60n + 1n, 3n)],
    [[true, false], 'bool', Uint8Array.of(1, 0)],
  ]) {
    const x = ws.tensor(data, { device });
    t.is(x.dtype, dtype);
    t.deepEqual(await x.read(), expected);
  }
});

deviceTest('plain numbers reach any dtype without passing through float32', async (t, device) => {
  const numbers = [0.1, 16777217, 2 ** 40 + 1, 1 + 2 ** -11 + 2 ** -40, -1.5, 0];
  for (const dtype of DTYPES.filter((dtype) => dtype !== 'complex64')) {
    const expected = numbers.map((value) => castValue(value, dtype));
    assertSame(t, await readValues(ws.tensor(numbers, { dtype, device })), expected, dtype);
  }
});

deviceTest('a typed array may be a window of its buffer, and may be given a shape', async (t, device) => {
  const window = Int16Array.from({ length: 10 }, (_, index) => index).subarray(3, 9);
  const x = ws.tensor(window, { shape: [2, 3], device });
  t.deepEqual(x.shape, [2, 3]);
  t.deepEqual(await x.read(), Int16Array.of(3, 4, 5, 6, 7, 8));
});

deviceTest('a typed array over shared memory is taken like any other', async (t, device) => {
  const shared = new Int32Array(new SharedArrayBuffer(12)).fill(5);
  t.deepEqual(await ws.tensor(shared, { device }).read(), Int32Array.of(5, 5, 5));
});

deviceTest('changing a shape array afterwards does not change the tensor', (t, device) => {
  const shape = [2, 3];
  const x = ws.zeros(shape, { device });
  shape[0] = 1000;
  t.throws(() => (x.shape[0] = 1000), { instanceOf: TypeError });
  t.deepEqual(x.shape, [2, 3]);
});

deviceTest('fromBytes decodes every dtype, from any kind of view at any address', async (t, device) => {
  for (const dtype of DTYPES) {
    const values = new Random(3).values(6, dtype);
    const bytes = encodeValues(values, dtype);
    const { buffer } = Uint8Array.of(0, ...bytes);
    for (const view of [bytes, new Uint8Array(buffer, 1), new DataView(buffer, 1)]) {
      const x = ws.fromBytes(view, { dtype, shape: [2, 3], device });
      assertSame(t, await readValues(x), values, dtype);
      assertSameBytes(t, await x.bytes(), bytes, dtype);
    }
  }
});

deviceTest('zeros and full set every element of every dtype, also in reused memory', async (t, device) => {
  for (const dtype of DTYPES) {
    for (const size of [1, 17, 4099]) {
      const filled = ws.full([size], -2.7, { dtype, device });
      assertSame(t, await readValues(filled), Array(size).fill(castValue(-2.7, dtype)), dtype);
      filled.dispose();
      const bytes = await ws.zeros([size], { dtype, device }).bytes();
      assertSameBytes(t, bytes, new Uint8Array(size * bytesPerElement(dtype)), dtype);
    }
  }
});

deviceTest('fill casts like copy, and keeps the sign of zero', async (t, device) => {
  for (const dtype of DTYPES) {
    for (const value of [-0, NaN, -Infinity, 1e30, 1 + 2 ** -11 + 2 ** -40]) {
      const x = ws.empty([2], { dtype, device });
      t.is(x.fill(value), x);
      assertSame(t, await readValues(x), Array(2).fill(castValue(value, dtype)), `${value} as ${dtype}`);
    }
  }
});

deviceTest('fill touches only its view', async (t, device) => {
  for (const dtype of ['uint8', 'float16', 'float32', 'complex64']) {
    for (const options of [{ offset: 1 }, { step: 2 }, { padding: 3 }, { padding: 16, order: [1, 0] }]) {
      const layout = planLayout([33, 130], options);
      const storage = ws.full([layout.storageSize], GAP_VALUE, { dtype, device });
      layout.viewOf(storage).fill(3);
      const expected = Array(layout.storageSize).fill(castValue(GAP_VALUE, dtype));
      for (const position of positionsOf(layout)) expected[position] = castValue(3, dtype);
      assertSame(t, await readValues(storage), expected, `${dtype} ${JSON.stringify(options)}`);
    }
  }
});

deviceTest('empty tensors can be made, converted and read', async (t, device) => {
  const made = [
    ws.tensor([[], []], { device }),
    ws.empty([2, 0], { device }),
    ws.full([2, 0], 1, { device }),
    ws.randn([2, 0], { device }),
    ws.fromBytes(new Uint8Array(0), { dtype: 'int8', shape: [2, 0], device }),
  ];
  for (const x of made) {
    t.deepEqual([x.shape, x.size], [[2, 0], 0]);
    t.deepEqual(await x.to({ dtype: 'float64', device: 'cpu' }).read(), new Float64Array(0));
    t.deepEqual(await x.fill(1).write([]).bytes(), new Uint8Array(0));
  }
});

deviceTest('randn is normal, with the deviation asked for and no correlation between neighbours', async (t, device) => {
  const count = 200_001;
  const drawn = await ws.randn([count], { seed: 5, std: 3, device }).read('float64');
  const values = drawn.map((value) => value / 3);
  const average = (term) => values.reduce((total, value, index) => total + term(value, index), 0) / count;
  const moments = [1, 2, 3, 4].map((power) => average((value) => value ** power));
  const correlations = [1, 2, 4].map((lag) => average((value, index) => value * values[(index + lag) % count]));
  const fiveSigma = [1, 2, 15, 96, 1, 1, 1].map((variance) => 5 * Math.sqrt(variance / count));
  assertClose(t, [...moments, ...correlations], [0, 1, 0, 3, 0, 0, 0], { rtol: 0, atol: fiveSigma });
});

deviceTest('randn repeats with a seed and only then', async (t, device) => {
  const draw = (seed) => ws.randn([33], { seed, device }).read();
  t.deepEqual(await draw(7), await draw(7));
  t.notDeepEqual(await draw(7), await draw(8));
  t.notDeepEqual(await draw(7), await draw(7 + 2 ** 32));
  t.notDeepEqual(await draw(), await draw());
});

gpuTest('a seed gives the same values as on the CPU, to rounding', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    const draw = (device) => ws.randn([4099], { seed: 1, dtype, device }).read();
    // The two sides may round to neighbouring values, after a logarithm, a root and a cosine of their own.
    const working = epsilon(dtype === 'float64' ? dtype : 'float32');
    assertClose(t, await draw(device), await draw('cpu'), { rtol: epsilon(dtype), atol: 32 * working, label: dtype });
  }
});

test('pinned tensors are ordinary CPU tensors, with or without a GPU', async (t) => {
  const x = ws.tensor([1, 2, 3], { pinned: true });
  t.is(x.device, 'cpu');
  t.deepEqual(await ws.add(x, x, { out: x }).read(), Float32Array.of(2, 4, 6));
  t.deepEqual(await ws.zeros([2], { device: 'cpu', pinned: true }).read(), new Float32Array(2));
});

test('fromBytes refuses a view whose buffer has been detached', (t) => {
  for (const View of [Uint8Array, DataView]) {
    const bytes = new View(new ArrayBuffer(4));
    structuredClone(bytes.buffer, { transfer: [bytes.buffer] });
    assertInvalid(t, () => ws.fromBytes(bytes, { dtype: 'uint8', shape: [0] }), /^fromBytes: .*detached/);
  }
});
