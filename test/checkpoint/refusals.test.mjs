import { execFileSync } from 'node:child_process';
import { readdirSync, truncateSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { gzipSync } from 'node:zlib';
import * as ws from 'warpstep';
import { assertInvalid, assertRejects } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { checkpointPath, lengthField, safetensorsBytes } from '../helpers/files.mjs';
import { peakBytesOf } from '../helpers/kernels.mjs';
import { Random } from '../helpers/random.mjs';
import { bytesPerElement } from '../reference/cast.mjs';

const HEADER = {
  __metadata__: { step: '3' },
  a: { dtype: 'F32', shape: [2, 2], data_offsets: [0, 16] },
  b: { dtype: 'U8', shape: [4], data_offsets: [16, 20] },
};
const DATA = Buffer.alloc(20, 1);
const VALID = safetensorsBytes(HEADER, DATA);
const withHeader = (change) => safetensorsBytes({ ...HEADER, ...change }, DATA);
const withB = (change) => withHeader({ b: { ...HEADER.b, ...change } });
const withRenamed = (text) => withHeader({ __metadata__: { 'warpstep.renamed': text } });
const startingWith = (magic) => Buffer.concat([Buffer.from(magic, 'latin1'), Buffer.alloc(100, 'x')]);

const BAD_FILES = {
  'an empty file': ['', /empty or truncated, at 0 bytes/],
  'a cut header': [VALID.subarray(0, 40), /truncated: its header claims \d+ bytes, and the file has 40/],
  'cut data': [VALID.subarray(0, -1), /truncated: its tensors need 20 bytes, and it holds 19/],
  'bytes after the data': [Buffer.concat([VALID, DATA]), /20 bytes after its last tensor/],
  'a Git LFS pointer': [startingWith('version https://git-lfs.github.com/spec/v1\n'), /Git LFS pointer/],
  'a .pt file': [startingWith('PK\x03\x04\0\0\x08\x08'), /zip archive.*\.pt/],
  'an old .pt file': [startingWith('\x80\x02\x8a\x0a\x6c\xfc\x9c\x46'), /pickle/],
  'an index of shards': ['{\n  "metadata": {}, "weight_map": {}}', /JSON; if it is an index/],
  'a gzipped checkpoint': [gzipSync(VALID), /gzip/],
  'a web page': ['<!DOCTYPE html><title>Not found</title>', /not safetensors/],
  'a header of 2^64 - 1 bytes': [startingWith('\xff'.repeat(8)), /limit is 100 MB/],
  'a header that is not JSON': [safetensorsBytes('{"a":'), /not valid JSON/],
  'a header that is not UTF-8': [safetensorsBytes(Buffer.from('{"\xff":1}', 'latin1')), /not valid JSON/],
  'a header that is a list': [safetensorsBytes('[]'), /not a JSON object/],
  'a deeply nested header': [
    safetensorsBytes(`{"a":${'['.repeat(1e5)}${']'.repeat(1e5)}}`),
    /nests more than 128 deep/,
  ],
  'metadata that is not text': [withHeader({ __metadata__: { step: 3 } }), /__metadata__ is not a map of strings/],
  'an entry that is null': [withHeader({ b: null }), /tensor 'b' is described by null/],
  'an unknown dtype': [withB({ dtype: 'F8_E8M0' }), /tensor 'b' has the unsupported dtype 'F8_E8M0'/],
  'a negative extent': [withB({ shape: [-2, -2] }), /tensor 'b' has the invalid shape \[-2, -2\]/],
  'a fractional extent': [withB({ shape: [0.5, 8] }), /invalid shape/],
  'a shape whose size overflows': [withB({ shape: [2 ** 32, 2 ** 32, 4] }), /invalid shape/],
  'too many dims': [withB({ shape: [4, ...Array(99).fill(1)] }), /has 100 dims/],
  'a shape that is not its bytes': [withB({ shape: [5] }), /needs 5 bytes, and its data_offsets span 4/],
  'one offset': [withB({ data_offsets: [16] }), /invalid data_offsets \[16\]/],
  'reversed offsets': [withB({ data_offsets: [20, 16] }), /span -4/],
  'overlapping tensors': [withB({ data_offsets: [12, 16] }), /tensor 'b' overlaps/],
  'a gap between tensors': [withB({ shape: [2], data_offsets: [18, 20] }), /tensor 'b' leaves a gap/],
  'a claim of a gigabyte': [withB({ shape: [2 ** 30], data_offsets: [16, 16 + 2 ** 30] }), /truncated/],
  'a broken list of renamed tensors': [withRenamed('[["a"]]'), /not a list of pairs/],
  'two tensors renamed alike': [withRenamed('[["a","b"]]'), /same name/],
};

for (const [title, [bytes, message]] of Object.entries(BAD_FILES)) {
  deviceTest(`load refuses ${title}, before it allocates`, async (t, device) => {
    const path = checkpointPath(t);
    writeFileSync(path, bytes);
    const allocated = await peakBytesOf(device, async () => {
      const error = await assertRejects(t, ws.load(path, { device }), 'ERR_BAD_CHECKPOINT', message);
      t.true(error.message.includes(path));
    });
    t.is(allocated, 0);
  });
}

cpuTest('load refuses a header over 100 MB that the file really holds', async (t, device) => {
  const path = checkpointPath(t);
  writeFileSync(path, lengthField(100_000_001));
  truncateSync(path, 100_000_009);
  await assertRejects(t, ws.load(path, { device }), 'ERR_BAD_CHECKPOINT', /claims 100000001 bytes.*100 MB/);
});

cpuTest('load refuses a file cut at any length', async (t, device) => {
  const path = checkpointPath(t);
  for (let length = 0; length < VALID.length; length++) {
    writeFileSync(path, VALID.subarray(0, length));
    await assertRejects(t, ws.load(path, { device }), 'ERR_BAD_CHECKPOINT', /truncated/);
  }
});

cpuTest('a missing path, a folder and a named pipe are refused without waiting', async (t, device) => {
  const path = checkpointPath(t);
  await t.throwsAsync(ws.load(path, { device }), { code: 'ENOENT' });
  await t.throwsAsync(ws.save(join(path, 'inside'), {}), { code: 'ENOENT' });
  execFileSync('mkfifo', [path]);
  for (const special of [path, dirname(path)]) {
    await assertRejects(t, ws.load(special, { device }), 'ERR_BAD_CHECKPOINT', /not a regular file/);
    await assertRejects(t, ws.save(special, {}), 'ERR_INVALID_ARGUMENT', /regular file/);
  }
});

const ODD_VALUES = [null, true, -1, 0, 1, 4, 16, 1.5, 2 ** 31, 2 ** 53, 1e300, '', 'F64', 'I8', '__proto__', {}];

function mutatedFile(random) {
  if (random.bits() % 2 === 0) {
    const bytes = Buffer.from(VALID);
    for (let left = random.integer(1, 4); left > 0; left--) {
      const replacement = random.pick([random.integer(0, 256), ...Buffer.from('019-e,"]')]);
      bytes[random.integer(0, bytes.length - DATA.length)] = replacement;
    }
    return bytes;
  }
  const header = structuredClone(HEADER);
  const parent = random.pick([header, header.a, header.b, header.a.shape, header.b.data_offsets, header.__metadata__]);
  const list = Array.from({ length: random.integer(0, 4) }, () => random.pick(ODD_VALUES));
  parent[random.pick(Object.keys(parent))] = random.pick([random.pick(ODD_VALUES), list, undefined]);
  return safetensorsBytes(header, DATA);
}

deviceTest('a mutated header is refused, or describes exactly the bytes that follow', async (t, device) => {
  const [path, random] = [checkpointPath(t), new Random(Number(process.env.WARPSTEP_TEST_SEED ?? 1))];
  const outcomes = new Set();
  for (let round = 0; round < 600; round++) {
    const bytes = mutatedFile(random);
    writeFileSync(path, bytes);
    const result = await ws.load(path, { device }).catch((error) => error);
    const expected = result.tensors ? DATA.length : 'ERR_BAD_CHECKPOINT';
    const loaded = Object.values(result.tensors ?? {});
    const outcome = result.code ?? loaded.reduce((total, { size, dtype }) => total + size * bytesPerElement(dtype), 0);
    t.is(outcome, expected, bytes.toString('latin1'));
    outcomes.add(outcome);
  }
  t.is(outcomes.size, 2, 'some mutations should be harmless');
});

deviceTest('bad arguments are named, and nothing is written', async (t, device) => {
  const path = checkpointPath(t);
  const [x, gone] = [ws.zeros([1], { device }), ws.zeros([1], { device })];
  gone.dispose();
  const refusals = [
    [['', { x }], /^save: expected path to be a non-empty string/],
    [[path], /tensors to be an object, got undefined/],
    [[path, [x]], /tensors to be an object/],
    [[path, x], /tensors to be a plain object/],
    [[path, new Map([['x', x]])], /tensors to be a plain object/],
    [[path, { x, nested: { x } }], /tensors\['nested'\]/],
    [[path, { x }, { meta: {} }], /unknown option 'meta'/],
    [[path, { x }, { metadata: { step: 3 } }], /metadata\['step'\] to be a string, got 3/],
    [[path, { x }, { metadata: { note: '\ud800' } }], /well-formed Unicode/],
    [[path, { x }, { metadata: { 'warpstep.renamed': '' } }], /reserved/],
  ];
  for (const [args, message] of refusals) await assertRejects(t, ws.save(...args), 'ERR_INVALID_ARGUMENT', message);
  await assertRejects(t, ws.save(path, { x, gone }), 'ERR_DISPOSED', /tensors\['gone'\]/);
  await assertRejects(t, ws.load(3), 'ERR_INVALID_ARGUMENT', /^load: expected path .*got 3/);
  await assertRejects(t, ws.load(path, { dtype: 'float32' }), 'ERR_INVALID_ARGUMENT', /unknown option 'dtype'/);
  assertInvalid(t, () => ws.Graph.capture(() => void ws.save(path, { x }), device), /^save/);
  t.deepEqual(readdirSync(dirname(path)), []);
});

cpuTest('brackets inside a name do not count as nesting', async (t, device) => {
  const [path, name] = [checkpointPath(t), `\\"${'['.repeat(200)}`];
  await ws.save(path, { [name]: ws.zeros([1], { device }) });
  t.deepEqual(Object.keys((await ws.load(path, { device })).tensors), [name]);
});
