import { mkdirSync, renameSync, rmSync, symlinkSync, truncateSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import * as ws from 'warpstep';
import { assertRejects, assertThrows } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { checkpointPath, temporaryFolder } from '../helpers/files.mjs';
import { allocatedBytes } from '../helpers/work.mjs';

const SHARDS = { 'one.safetensors': { a: [1, 2], b: [3] }, 'two.safetensors': { c: [4, 5, 6] } };
const WEIGHT_MAP = { a: 'one.safetensors', b: 'one.safetensors', c: 'two.safetensors' };
const VALUES = { a: [1, 2], b: [3], c: [4, 5, 6] };

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value)]));
const valuesOf = ({ tensors }) => mapValues(tensors, (tensor) => [...tensor.readSync()]);

/** Resolves to the index's path. `index` is an object, or the text to use as it is. */
async function writeModel(t, index, shards = SHARDS) {
  const folder = join(temporaryFolder(t), 'model');
  mkdirSync(folder);
  for (const [name, values] of Object.entries(shards)) {
    const tensors = mapValues(values, (data) => ws.tensor(data, { device: 'cpu' }));
    await ws.save(join(folder, name), tensors, { metadata: { format: 'pt' } });
    for (const tensor of Object.values(tensors)) tensor.dispose();
  }
  const path = join(folder, 'model.safetensors.index.json');
  writeFileSync(path, typeof index === 'string' ? index : JSON.stringify(index, undefined, 2));
  return path;
}

deviceTest('an index loads with its shards', async (t, device) => {
  const loaded = await ws.load(await writeModel(t, { metadata: { total_size: 24 }, weight_map: WEIGHT_MAP }), {
    device,
  });
  t.deepEqual(valuesOf(loaded), VALUES);
  t.is(loaded.tensors.c.device, device);
  t.deepEqual(loaded.metadata, { format: 'pt', total_size: '24' });
});

cpuTest('a byte order mark, Windows line ends and shards that are links are ordinary', async (t, device) => {
  const path = await writeModel(t, `\ufeff\r\n${JSON.stringify({ weight_map: WEIGHT_MAP })}\r\n`);
  const shard = join(dirname(path), 'two.safetensors');
  renameSync(shard, join(dirname(path), '../blob'));
  symlinkSync('../blob', shard);
  t.deepEqual(valuesOf(await ws.load(path, { device })), VALUES);
});

cpuTest('the index chooses between two copies, and a tensor that it leaves out is loaded too', async (t, device) => {
  const shards = {
    'one.safetensors': { c: [0], a: [1, 2], b: [3] },
    'two.safetensors': { c: [4, 5, 6], a: [0], d: [7] },
  };
  const loaded = await ws.load(await writeModel(t, { weight_map: WEIGHT_MAP }, shards), { device });
  t.deepEqual(valuesOf(loaded), { ...VALUES, d: [7] });
});

async function assertRefused(t, path, message) {
  ws.resetPeakMemory('cpu');
  const before = allocatedBytes('cpu');
  await assertRejects(t, ws.load(path, { device: 'cpu' }), 'ERR_BAD_CHECKPOINT', message);
  t.is(ws.memoryStats('cpu').peakBytes, before);
}

cpuTest("a shard's name may not lead out of the folder", async (t) => {
  const path = await writeModel(t, '', { ...SHARDS, '../outside.safetensors': { c: [1] } });
  const outside = join(dirname(path), '../outside.safetensors');
  for (const c of ['../outside.safetensors', './x/../../outside.safetensors', outside, '', 'a\0b', 7]) {
    writeFileSync(path, JSON.stringify({ weight_map: { ...WEIGHT_MAP, c } }));
    await assertRefused(t, path, /tensor 'c' is .*not a path inside the index's folder/);
  }
});

cpuTest('a broken index or shard is named before any tensor is allocated', async (t) => {
  await assertRefused(t, await writeModel(t, '{"weight_map": '), /not valid JSON/);
  await assertRefused(t, await writeModel(t, { architectures: [] }), /no weight_map/);
  const lacking = { weight_map: { ...WEIGHT_MAP, b: 'two.safetensors' } };
  await assertRefused(t, await writeModel(t, lacking), /'two.safetensors' lacks tensor 'b'/);
  const twice = mapValues(SHARDS, (values) => ({ ...values, d: [0] }));
  await assertRefused(t, await writeModel(t, { weight_map: WEIGHT_MAP }, twice), /'d' is in both/);

  const path = await writeModel(t, { weight_map: WEIGHT_MAP });
  truncateSync(join(dirname(path), 'two.safetensors'), 20);
  await assertRefused(t, path, /'two.safetensors' is unusable: it is truncated/);
  rmSync(join(dirname(path), 'two.safetensors'));
  await assertRefused(t, path, /'two.safetensors' is unusable: ENOENT/);
});

cpuTest('a safetensors file whose name ends in .json is not taken for an index', async (t, device) => {
  const path = `${checkpointPath(t)}.json`;
  await ws.save(path, { a: ws.tensor([1], { device }) });
  t.deepEqual(valuesOf(await ws.load(path, { device })), { a: [1] });
});

deviceTest('disposing a loaded checkpoint disposes its tensors', async (t, device) => {
  const loaded = await ws.load(await writeModel(t, { weight_map: WEIGHT_MAP }), { device });
  t.deepEqual(Object.keys(loaded), ['tensors', 'metadata']);
  const before = allocatedBytes(device);
  loaded[Symbol.dispose]();
  t.is(before - allocatedBytes(device), 24);
  assertThrows(t, () => loaded.tensors.a.readSync(), 'ERR_DISPOSED');
  t.notThrows(() => loaded.dispose());
});
