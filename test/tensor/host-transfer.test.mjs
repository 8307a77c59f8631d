import * as ws from 'warpstep';
import { assertSame } from '../helpers/assertions.mjs';
import { assertSameBytes } from '../helpers/copies.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { AWKWARD_LAYOUTS, makeTensor, readValues } from '../helpers/tensors.mjs';
import { keepBusy } from '../helpers/work.mjs';
import { castValues, DTYPES, encodeValues } from '../reference/cast.mjs';

const ARRAY_OF = {
  float64: Float64Array,
  float32: Float32Array,
  float16: Float32Array,
  bfloat16: Float32Array,
  float8_e5m2: Float32Array,
  int64: BigInt64Array,
  int32: Int32Array,
  int16: Int16Array,
  int8: Int8Array,
  uint8: Uint8Array,
  bool: Uint8Array,
  complex64: Float32Array,
};

deviceTest('read, readSync and bytes give row-major values for every dtype and layout', async (t, device) => {
  const shape = [3, 5];
  for (const dtype of DTYPES) {
    const values = new Random(1).values(15, dtype);
    for (const [name, layoutOf] of Object.entries(AWKWARD_LAYOUTS)) {
      const x = makeTensor(values, { shape, dtype, device, ...layoutOf(shape) });
      const expected = ARRAY_OF[dtype].from(values.flat());
      t.deepEqual([await x.read(), x.readSync()], [expected, expected], `${dtype} ${name}`);
      assertSameBytes(t, await x.bytes(), encodeValues(values, dtype), `${dtype} ${name}`);
    }
  }
});

deviceTest('read converts to the dtype asked for', async (t, device) => {
  const values = [0.1, -2.9, 2 ** 31 + 5];
  const x = ws.tensor(values, { dtype: 'float64', device });
  for (const dtype of ['float32', 'float64', 'int32']) {
    t.deepEqual(await x.read(dtype), ARRAY_OF[dtype].from(castValues(values, dtype)));
  }
});

deviceTest('item gives a number for every real dtype', async (t, device) => {
  for (const dtype of DTYPES.filter((dtype) => dtype !== 'complex64')) {
    t.is(await ws.tensor([0, 3], { dtype, device }).slice(0, 1).item(), dtype === 'bool' ? 1 : 3, dtype);
  }
});

deviceTest('a read sees its own point of the stream, whatever is queued after it', async (t, device) => {
  const x = ws.zeros([1000], { device });
  keepBusy(device).dispose();
  const readings = [1, 2, 3, 4, 5].map((value) => x.fill(value).read());
  x.fill(-1).dispose();
  for (const [index, reading] of readings.entries()) assertSame(t, await reading, Array(1000).fill(index + 1));
});

deviceTest('an array that was read is the caller’s own', async (t, device) => {
  const x = ws.tensor([1, 2], { device });
  const first = await x.read();
  first[0] = 9;
  t.deepEqual(await x.read(), Float32Array.of(1, 2));
  x.fill(0);
  await ws.synchronize(device);
  t.deepEqual(first, Float32Array.of(9, 2));
});

deviceTest('write converts flat or nested data into any view', async (t, device) => {
  const x = ws.zeros([2, 4], { dtype: 'int16', device });
  const columns = x.slice(1, 0, 4, 2).transpose();
  t.is(columns.write(Float64Array.of(1.9, 2, 3, 4)), columns);
  t.deepEqual(await readValues(x), [1, 0, 3, 0, 2, 0, 4, 0]);
  x.slice(0, 1).write([[5, 6n, true, 8]]);
  t.deepEqual(await readValues(x), [1, 0, 3, 0, 5, 6, 1, 8]);
});

for (const state of ['idle', 'busy']) {
  deviceTest(`an upload keeps its values when the array is reused at once, stream ${state}`, async (t, device) => {
    // The last size spans several of the pieces in which uploads are staged.
    for (const size of [3, 70_001, 5_000_003]) {
      const data = new Int32Array(size).map((_, index) => index);
      const original = new Uint8Array(data.slice().buffer);
      const written = ws.empty([size], { dtype: 'int32', device });
      await ws.synchronize(device);
      if (state === 'busy') keepBusy(device).dispose();
      const made = ws.tensor(data, { device });
      const raw = ws.fromBytes(data, { dtype: 'int32', shape: [size], device });
      written.write(data);
      data.fill(-1);
      structuredClone(data.buffer, { transfer: [data.buffer] });
      for (const x of [made, raw, written]) assertSameBytes(t, await x.bytes(), original, `${size} elements`);
    }
  });
}

deviceTest('one array feeds many writes behind a busy stream', async (t, device) => {
  const [row, table] = [new Float32Array(100), ws.empty([200, 100], { device })];
  keepBusy(device).dispose();
  for (let index = 0; index < 200; index++) table.slice(0, index, index + 1).write(row.fill(index));
  const expected = Array.from({ length: table.size }, (_, index) => Math.floor(index / 100));
  assertSame(t, await table.read(), expected);
});

deviceTest('a write does not overtake work that still reads the tensor', async (t, device) => {
  const x = ws.tensor([1, 2], { device });
  keepBusy(device).dispose();
  const before = x.to();
  x.write([3, 4]);
  t.deepEqual([await readValues(before), await readValues(x)].flat(), [1, 2, 3, 4]);
});
