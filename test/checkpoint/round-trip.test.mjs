import { readFileSync, writeFileSync } from 'node:fs';
import * as ws from 'warpstep';
import { assertSame } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { checkpointPath, safetensorsBytes } from '../helpers/files.mjs';
import { assertSameBits, bitsOf } from '../helpers/kernels.mjs';
import { Random } from '../helpers/random.mjs';
import { AWKWARD_LAYOUTS, makeTensor, readValues } from '../helpers/tensors.mjs';
import { bytesPerElement, DTYPES } from '../reference/cast.mjs';

/** The format's own names. */
const FILE_DTYPES = {
  float64: 'F64',
  float32: 'F32',
  float16: 'F16',
  bfloat16: 'BF16',
  float8_e5m2: 'F8_E5M2',
  int64: 'I64',
  int32: 'I32',
  int16: 'I16',
  int8: 'I8',
  uint8: 'U8',
  bool: 'BOOL',
  complex64: 'C64',
};

async function roundTrip(t, device, tensors, options) {
  const path = checkpointPath(t);
  await ws.save(path, tensors, options);
  return { path, ...(await ws.load(path, { device })) };
}

function parse(path) {
  const bytes = readFileSync(path);
  const start = 8 + Number(bytes.readBigUInt64LE());
  return { start, header: JSON.parse(bytes.subarray(8, start).toString()), data: bytes.subarray(start) };
}

deviceTest('every dtype keeps its shape and every bit, in a file that follows the format', async (t, device) => {
  const random = new Random();
  const tensors = {};
  for (const dtype of DTYPES) {
    for (const shape of [[], [0, 3], [3, 111]]) {
      const length = shape.reduce((a, b) => a * b, bytesPerElement(dtype));
      const bytes = Uint8Array.from(random.integers(length, 0, dtype === 'bool' ? 2 : 256));
      tensors[`${dtype} [${shape}]`] = ws.fromBytes(bytes, { dtype, shape, device });
    }
  }
  const bits = await bitsOf(tensors);
  const loaded = await roundTrip(t, device, tensors);
  assertSameBits(t, await bitsOf(loaded.tensors), bits);
  t.deepEqual(loaded.metadata, {});

  const { start, header, data } = parse(loaded.path);
  t.is(data.length, Object.values(bits).join('').length / 2);
  for (const [name, { dtype, shape }] of Object.entries(tensors)) {
    const back = loaded.tensors[name];
    t.deepEqual([back.dtype, back.shape, back.device], [dtype, shape, device]);
    t.deepEqual([header[name].dtype, header[name].shape], [FILE_DTYPES[dtype], shape]);
    const [begin, end] = header[name].data_offsets;
    t.is(data.subarray(begin, end).toString('hex'), bits[name], name);
    t.is((start + begin) % bytesPerElement(dtype), 0, `${name} is aligned`);
  }
});

deviceTest("it reads another writer's file: any order, no padding, unaligned data", async (t, device) => {
  const path = checkpointPath(t);
  const header = {
    wide: { data_offsets: [3, 11], shape: [1], dtype: 'F64' },
    __metadata__: { format: 'pt' },
    narrow: { dtype: 'I8', shape: [3, 1], data_offsets: [0, 3] },
  };
  writeFileSync(path, safetensorsBytes(header, Buffer.from('01ff02000000000000f83f', 'hex')));
  const { tensors, metadata } = await ws.load(path, { device });
  t.deepEqual(metadata, { format: 'pt' });
  assertSame(t, await tensors.narrow.read(), [1, -1, 2]);
  assertSame(t, await tensors.wide.read(), [1.5]);
});

deviceTest('views are saved as their values, in row-major order', async (t, device) => {
  const shape = [3, 4, 5];
  const values = new Random().values(60, 'float16');
  const views = Object.entries(AWKWARD_LAYOUTS).map(([name, layoutOf]) => [
    name,
    makeTensor(values, { shape, dtype: 'float16', device, ...layoutOf(shape) }),
  ]);
  const complex = ws.tensor([1, 2, 3, 4], { dtype: 'complex64', device }).conj();
  const expanded = ws.tensor([1, 2], { device }).expand([2, 2]);
  const { tensors } = await roundTrip(t, device, {
    ...Object.fromEntries(views),
    expanded,
    conjugate: complex,
    negated: complex.imag(),
  });
  for (const [name] of views) assertSame(t, await tensors[name].read(), values, name);
  assertSame(t, await tensors.expanded.read(), [1, 2, 1, 2]);
  assertSame(t, (await readValues(tensors.conjugate)).flat(), [1, -2, 3, -4]);
  assertSame(t, await tensors.negated.read(), [-2, -4]);
});

deviceTest('tensors larger than the 32 MiB that move at a time', async (t, device) => {
  const counting = new Int32Array(2 ** 23 + 6).map((_, i) => i);
  const flat = ws.tensor(counting, { device });
  const tensors = {
    before: flat.slice(0, 0, 3),
    flat,
    transposed: flat.reshape([1, -1, 2]).transpose(1, 2),
    after: ws.full([5], 9, { dtype: 'uint8', device }),
  };
  const loaded = await roundTrip(t, device, tensors);
  for (const [name, tensor] of Object.entries(tensors)) {
    t.is(Buffer.compare(await loaded.tensors[name].bytes(), await tensor.bytes()), 0, name);
  }
});

deviceTest('a save holds the values as they were at the call', async (t, device) => {
  const path = checkpointPath(t);
  const [changed, dropped] = [ws.zeros([2 ** 23 + 1], { device }), ws.full([3], 5, { device })];
  const tensors = { changed: changed.fill(1), dropped };
  const metadata = { step: '1' };
  const saving = ws.save(path, tensors, { metadata });
  changed.fill(2);
  dropped.dispose();
  ws.full([3], 6, { device });
  delete tensors.changed;
  metadata.step = '2';
  await saving;
  const loaded = await ws.load(path, { device });
  t.true((await loaded.tensors.changed.read()).every((value) => value === 1));
  assertSame(t, await loaded.tensors.dropped.read(), [5, 5, 5]);
  t.deepEqual(loaded.metadata, { step: '1' });
});

deviceTest('a save follows the current stream', async (t, device) => {
  const path = checkpointPath(t);
  const [tensor, stream] = [ws.zeros([2 ** 20], { device }), new ws.Stream(device)];
  let saving;
  ws.withStream(stream, () => {
    for (let i = 0; i < 20; i++) ws.add(tensor, 1, { out: tensor });
    saving = ws.save(path, { tensor });
    tensor.fill(0);
  });
  await saving;
  t.true((await (await ws.load(path, { device })).tensors.tensor.read()).every((value) => value === 20));
  stream.dispose();
});

deviceTest('any string works as a name', async (t, device) => {
  const names = ['__proto__', '__metadata__', 'constructor', 'then', 'renamed.0', '', '0', 'a/b"\\\n\0', '重み🙂'];
  names.push('\ud800', 'x\udc00', '\ufffd', '\ufeff');
  const given = Object.fromEntries(names.map((name, index) => [name, ws.tensor([index], { device })]));
  const notes = Object.fromEntries([
    ['__proto__', 'text'],
    ['', '🙂\0"'],
  ]);
  const { tensors, metadata, path } = await roundTrip(t, device, given, { metadata: notes });
  assertSameBits(t, await bitsOf(tensors), await bitsOf(given));
  t.is(Object.getPrototypeOf(tensors), Object.prototype);
  t.deepEqual(Object.entries(metadata), Object.entries(notes));
  // Other readers refuse a lone surrogate, even an escaped one.
  t.true(Object.keys(parse(path).header).every((name) => name.isWellFormed()));
});

deviceTest('no tensors, and thousands of them', async (t, device) => {
  t.deepEqual((await roundTrip(t, device, {})).tensors, {});
  const all = ws.randn([2000], { device, seed: 1 });
  const many = Object.fromEntries(Array.from({ length: 2000 }, (_, i) => [`p${i}`, all.slice(0, i, i + 1)]));
  assertSameBits(t, await bitsOf((await roundTrip(t, device, many)).tensors), await bitsOf(many));
});

gpuTest('one file takes tensors from several devices, and loads onto any', async (t, device) => {
  const places = [{ device }, { device: 'cpu' }, { device }, { device: 'cpu', pinned: true }];
  const tensors = Object.fromEntries(places.map((place, seed) => [seed, ws.randn([1001], { ...place, seed })]));
  for (const target of ['cpu', device]) {
    const loaded = (await roundTrip(t, target, tensors)).tensors;
    t.true(Object.values(loaded).every((tensor) => tensor.device === target));
    assertSameBits(t, await bitsOf(loaded), await bitsOf(tensors));
  }
});
