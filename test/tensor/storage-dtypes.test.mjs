// float8_e4m3 and the wide unsigned integers, which files hold and no op computes with.
import { readFileSync, writeFileSync } from 'node:fs';
import * as ws from 'warpstep';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { readValues } from '../helpers/tensors.mjs';
import { castValues, DTYPES } from '../reference/cast.mjs';

const E4M3 = 'float8_e4m3';
const BYTES = Uint8Array.from({ length: 256 }, (_, byte) => byte);

function decodeE4M3(byte) {
  const [sign, exponent, fraction] = [byte >> 7 ? -1 : 1, (byte >> 3) & 15, byte & 7];
  if (exponent === 15 && fraction === 7) return NaN;
  return sign * (exponent === 0 ? fraction / 8 : 1 + fraction / 8) * 2 ** (Math.max(exponent, 1) - 7);
}

/** The magnitudes by their codes. NaN's stands where 480 would. */
const GRID = [...Array.from(BYTES.subarray(0, 127), decodeE4M3), 480];

function roundToE4M3(value) {
  const magnitude = Math.abs(value);
  const above = GRID.findIndex((point) => point >= magnitude);
  if (above <= 0) return above === 0 ? value : NaN;
  const middle = (GRID[above - 1] + GRID[above]) / 2;
  const code = magnitude > middle || (magnitude === middle && above % 2 === 0) ? above : above - 1;
  return Math.sign(value) * decodeE4M3(code);
}

/** A tensor, one that is misaligned and one with gaps, which all hold its values. */
function inEachLayout(source) {
  const { size, dtype, device } = source;
  const spare = () => ws.zeros([2 * size], { dtype, device });
  return [
    source,
    spare()
      .slice(0, 1, size + 1)
      .copyFrom(source),
    spare()
      .slice(0, 0, 2 * size, 2)
      .copyFrom(source),
  ];
}

async function assertCasts(t, source, dtype, expected) {
  const label = `${source.dtype} to ${dtype}`;
  for (const view of inEachLayout(source)) assertSame(t, await readValues(view.to({ dtype })), expected, label);
  const listed = ws.zeros(source.shape, { dtype, device: source.device });
  ws.copyMany([source], [listed]);
  assertSame(t, await readValues(listed), expected, `copyMany of ${label}`);
}

deviceTest('every e4m3 value casts exactly to every dtype', async (t, device) => {
  const source = ws.fromBytes(BYTES, { dtype: E4M3, shape: [256], device });
  const values = Array.from(BYTES, decodeE4M3);
  assertSame(t, await source.read(), values);
  for (const dtype of DTYPES) await assertCasts(t, source, dtype, castValues(values, dtype));
});

deviceTest('a cast to e4m3 rounds once, to nearest even, and overflows to NaN', async (t, device) => {
  const ties = GRID.slice(1).map((point, i) => (point + GRID[i]) / 2);
  const near = ties.flatMap((tie) =>
    [0, 2 ** -7, 2 ** -22, 2 ** -50].flatMap((gap) => [tie * (1 - gap), tie * (1 + gap)]),
  );
  const wanted = [...GRID, ...near, 1e-40, 1e5, 1e38, Infinity, NaN].flatMap((value) => [value, -value]);
  for (const dtype of ['float64', 'float32', 'float16', 'bfloat16', 'float8_e5m2', 'int32']) {
    const values = castValues(wanted, dtype);
    await assertCasts(t, ws.tensor(Float64Array.from(values), { dtype, device }), E4M3, values.map(roundToE4M3));
  }
  t.deepEqual(await ws.full([2], 17, { dtype: E4M3, device }).toArray(), [16, 16]);
});

for (const bits of [16, 32, 64]) {
  const dtype = `uint${bits}`;
  const asRead = (integer) => (bits === 64 ? integer : Number(integer));

  deviceTest(`${dtype} casts exactly to and from every dtype`, async (t, device) => {
    const top = 2n ** BigInt(bits - 1);
    // Around the ties of bfloat16 and float32 in the top binade, where a second rounding would show.
    const ties = [8n, 24n].flatMap((shift) => [-1n, 0n, 1n].map((by) => top + (top >> shift) + by));
    const integers = [0n, 1n, 300n, top - 1n, top, 2n * top - 1n, ...ties];
    const source = ws.tensor(integers, { dtype, device });
    t.is((await source.read()).constructor, { 16: Uint16Array, 32: Uint32Array, 64: BigUint64Array }[bits]);
    t.deepEqual(await source.toArray(), integers.map(asRead));
    for (const to of DTYPES) await assertCasts(t, source, to, castValues(integers, to));
    await assertCasts(
      t,
      source,
      E4M3,
      integers.map((integer) => roundToE4M3(Number(integer))),
    );
    await assertCasts(
      t,
      source,
      'uint16',
      integers.map((integer) => Number(BigInt.asUintN(16, integer))),
    );

    const limit = bits === 64 ? 2n ** 64n - 1n : 2n ** 63n - 1n;
    const floats = [
      [2.9, 2n],
      [-1, -1n],
      [NaN, 0n],
      [Number(top), top],
      [1.5 * Number(top), top + top / 2n],
      [1e30, limit],
    ];
    for (const from of ['float64', 'float32', 'bfloat16']) {
      const given = ws.tensor(
        floats.map(([float]) => float),
        { dtype: from, device },
      );
      await assertCasts(
        t,
        given,
        dtype,
        floats.map(([, integer]) => asRead(BigInt.asUintN(bits, integer))),
      );
    }
    assertInvalid(t, () => ws.add(source, 1), new RegExp(`got '${dtype}'`));
  });
}

deviceTest('bool and integers cast to floats in packs', async (t, device) => {
  const integers = Array.from({ length: 1031 }, (_, i) => BigInt((i - 515) * (i % 3 ? 1 : 65_537)));
  for (const from of ['bool', 'int32', 'int64']) {
    const source = ws.tensor(integers, { dtype: from, device });
    for (const to of ['float32', 'float16', 'bfloat16'])
      await assertCasts(t, source, to, castValues(castValues(integers, from), to));
  }
});

deviceTest('a file with these dtypes loads, reads and saves as it was', async (t, device) => {
  const arrays = {
    U64: BigUint64Array.of(1n, 2n ** 64n - 1n),
    U32: Uint32Array.of(2, 2 ** 32 - 1),
    U16: Uint16Array.of(3, 65535),
    F8_E4M3: Uint8Array.of(0x38, 0xfe),
  };
  let end = 0;
  const entries = Object.entries(arrays).map(([dtype, { byteLength }]) => [
    dtype,
    { dtype, shape: [2], data_offsets: [end, (end += byteLength)] },
  ]);
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const path = checkpointPath(t);
  const pieces = [BigUint64Array.of(BigInt(header.length)), header, ...Object.values(arrays)];
  writeFileSync(
    path,
    Buffer.concat(pieces.map((piece) => Buffer.from(piece.buffer, piece.byteOffset, piece.byteLength))),
  );
  for (let round = 0; round < 2; round++) {
    const { tensors } = await ws.load(path, { device });
    for (const name of ['U64', 'U32', 'U16']) t.deepEqual(await tensors[name].read(), arrays[name]);
    t.deepEqual([tensors.F8_E4M3.dtype, await tensors.F8_E4M3.toArray()], [E4M3, [1, -448]]);
    await ws.save(path, tensors);
  }
  for (const name of Object.keys(arrays)) t.true(readFileSync(path, 'latin1').includes(`"dtype":"${name}"`));
  t.is(ws.tensor(arrays.U64, { device }).dtype, 'uint64');
  assertInvalid(t, () => ws.tensor([-1n], { dtype: 'uint64', device }), /fits uint64/);
});
