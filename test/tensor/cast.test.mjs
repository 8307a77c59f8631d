import * as ws from 'warpstep';
import { assertSame } from '../helpers/assertions.mjs';
import { assertSameBytes } from '../helpers/copies.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { readValues } from '../helpers/tensors.mjs';
import {
  bytesPerElement,
  castValue,
  castValues,
  decodeFloat,
  DTYPES,
  encodeValues,
  FLOAT_FORMATS,
  largestFinite,
  smallestSubnormal,
  spacingAt,
} from '../reference/cast.mjs';
import test from '../helpers/test.mjs';

const FLOATS = Object.keys(FLOAT_FORMATS);
const NARROW_FLOATS = ['float16', 'bfloat16', 'float8_e5m2'];

const withBothSigns = (values) => values.flatMap((value) => [value, -value]);
const tensorOf = (values, dtype, device) =>
  ws.fromBytes(encodeValues(values, dtype), { dtype, shape: [values.length], device });

function bitPatterns(dtype) {
  const Words = bytesPerElement(dtype) === 1 ? Uint8Array : Uint16Array;
  return Words.from({ length: 256 ** bytesPerElement(dtype) }, (_, bits) => bits);
}

/** Vector and scalar kernels may convert with different instructions, so each cast runs aligned and strided. */
async function checkCast(t, source, values, dtype) {
  const expected = castValues(values, dtype);
  const spaced = ws.empty([2 * source.size], { dtype, device: source.device }).slice(0, 1, undefined, 2);
  const label = `${source.dtype} to ${dtype}`;
  assertSame(t, await readValues(source.to({ dtype })), expected, label);
  assertSame(t, await readValues(spaced.copyFrom(source)), expected, `${label}, strided`);
}

test('the reference agrees with the casts that JavaScript has, and with known encodings', (t) => {
  const random = new Random(1);
  const values = Array.from({ length: 20_000 }, () => random.normal() * 2 ** random.integer(-160, 140));
  assertSame(t, castValues(values, 'float32'), values.map(Math.fround));
  const floats = Float32Array.from(values);
  assertSameBytes(t, encodeValues(floats, 'float32'), new Uint8Array(floats.buffer), 'float32');
  const integers = random.values(1000, 'int64');
  assertSame(t, castValues(integers, 'float64'), integers.map(Number));
  const halves = [0x3c00, 0xc000, 0x7bff, 0x0001, 0x7c00].map((bits) => decodeFloat(bits, 'float16'));
  t.deepEqual(halves, [1, -2, 65504, 2 ** -24, Infinity]);
});

const EDGES = [
  NaN,
  ...withBothSigns([0, 0.1, 0.5, 0.999, 1, 1.5, 2.5, 100.7, 1e10, 1e19, 1e30, 1e300, Infinity]),
  ...withBothSigns([7, 8, 15, 16, 24, 31, 32, 53, 63, 64].flatMap((bits) => [2 ** bits - 1, 2 ** bits, 2 ** bits + 1])),
  ...withBothSigns(FLOATS.flatMap((dtype) => [largestFinite(dtype), smallestSubnormal(dtype)])),
  ...withBothSigns([2n ** 53n + 1n, 2n ** 63n - 1n, 2n ** 40n + 300n]),
  [0, 1],
  [-0, NaN],
];

deviceTest('every pair of dtypes casts edge values and random ones exactly', async (t, device) => {
  for (const from of DTYPES) {
    const values = [...castValues(EDGES, from), ...new Random(1).values(200, from, { std: 100 })];
    const source = tensorOf(values, from, device);
    for (const to of DTYPES) await checkCast(t, source, values, to);
  }
});

for (const from of NARROW_FLOATS) {
  deviceTest(`every ${from} bit pattern casts to every float dtype`, async (t, device) => {
    const patterns = bitPatterns(from);
    const source = ws.fromBytes(patterns, { dtype: from, shape: [patterns.length], device });
    const values = Array.from(patterns, (bits) => decodeFloat(bits, from));
    for (const to of FLOATS) await checkCast(t, source, values, to);
    assertSameBytes(t, await source.to().bytes(), new Uint8Array(patterns.buffer), 'NaN payloads in a plain copy');
  });
}

/** Each tie between two values of the narrower dtype, and the two values of `from` on either side of it. */
function aroundTies(values, from, to) {
  return values.filter(Number.isFinite).flatMap((value) => {
    const tie = value + ((value < 0 ? -1 : 1) * spacingAt(value, to)) / 2;
    return [tie - spacingAt(tie, from), tie, tie + spacingAt(tie, from)];
  });
}

for (const from of ['float64', 'float32']) {
  deviceTest(`${from} rounds once, to nearest even, around every tie of each narrow float`, async (t, device) => {
    for (const to of NARROW_FLOATS) {
      const targets = Array.from(bitPatterns(to), (bits) => decodeFloat(bits, to));
      const values = aroundTies(targets, from, to);
      await checkCast(t, tensorOf(values, from, device), values, to);
    }
  });
}

deviceTest('float64 rounds to float32 around ties, subnormal ones and the last one included', async (t, device) => {
  const random = new Random(1);
  const patterns = [0, 1, 2, 0x7fffff, 0x7f7fffff, ...Array.from({ length: 3000 }, () => random.bits())];
  const targets = patterns.map((bits) => decodeFloat(bits, 'float32'));
  const values = aroundTies(targets, 'float64', 'float32');
  await checkCast(t, tensorOf(values, 'float64', device), values, 'float32');
});

deviceTest('integers round once, however far below the tie their last bit lies', async (t, device) => {
  for (const [from, width] of Object.entries({ int64: 63, int32: 31, int16: 15 })) {
    for (const to of FLOATS) {
      const tieBit = FLOAT_FORMATS[to].fractionBits + 1;
      const integers = [];
      for (let top = tieBit; top < width; top++) {
        for (const halves of [1n, 3n]) {
          const tie = (1n << BigInt(top)) + (halves << BigInt(top - tieBit));
          integers.push(tie - 1n, tie, tie + 1n);
        }
      }
      const values = castValues(withBothSigns(integers), from);
      await checkCast(t, tensorOf(values, from, device), values, to);
    }
  }
});

deviceTest('e5m2 rounds to nearest even and overflows to infinity', async (t, device) => {
  const x = ws.tensor([1e-24, 1.125, 1.1251, 1.375, 61440, Infinity], { device });
  t.deepEqual(await readValues(x.to({ dtype: 'float8_e5m2' })), [0, 1, 1.25, 1.5, Infinity, Infinity]);
});

deviceTest('e5m2 is the top byte of a float16', async (t, device) => {
  const bytes = bitPatterns('float8_e5m2');
  const halves = Uint16Array.from(bytes, (byte) => byte << 8);
  const narrow = ws.fromBytes(bytes, { dtype: 'float8_e5m2', shape: [256], device });
  assertSame(t, await narrow.read(), await ws.fromBytes(halves, { dtype: 'float16', shape: [256], device }).read());
});

deviceTest('float to integer truncates, saturates to int64 and then wraps', async (t, device) => {
  const x = ws.tensor([-1, 2.9, -2.9, 300, NaN, Infinity, -Infinity], { device });
  t.deepEqual(await readValues(x.to({ dtype: 'uint8' })), [255, 2, 254, 44, 0, 255, 0]);
  t.deepEqual(await readValues(x.to({ dtype: 'int32' })), [-1, 2, -2, 300, 0, -1, 0]);
  t.deepEqual(await readValues(x.slice(0, 4).to({ dtype: 'int64' })), [0n, 2n ** 63n - 1n, -(2n ** 63n)]);
});

deviceTest('any non-zero byte of a bool counts as 1', async (t, device) => {
  const flags = ws.fromBytes(Uint8Array.of(0, 1, 2, 255), { dtype: 'bool', shape: [4], device });
  for (const dtype of ['uint8', 'int32', 'float16', 'float32']) {
    const expected = [0, 1, 1, 1].map((value) => castValue(value, dtype));
    t.deepEqual(await readValues(flags.to({ dtype })), expected, dtype);
  }
});
