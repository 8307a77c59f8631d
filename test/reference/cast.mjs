// Exact casts between dtypes. A value is a number, a bigint (int64), 0 or 1 (bool), or [re, im] (complex64).

/** Stored bits of the fraction and of the exponent. */
export const FLOAT_FORMATS = {
  float64: { fractionBits: 52, exponentBits: 11 },
  float32: { fractionBits: 23, exponentBits: 8 },
  float16: { fractionBits: 10, exponentBits: 5 },
  bfloat16: { fractionBits: 7, exponentBits: 8 },
  float8_e5m2: { fractionBits: 2, exponentBits: 5 },
};
export const INTEGER_BITS = { int64: 64, int32: 32, int16: 16, int8: 8, uint8: 8 };

/** The floats that ops compute with; float8_e5m2 is for storage only. */
export const FLOAT_DTYPES = ['float64', 'float32', 'float16', 'bfloat16'];
export const INTEGER_DTYPES = Object.keys(INTEGER_BITS);
export const DTYPES = [...Object.keys(FLOAT_FORMATS), ...INTEGER_DTYPES, 'bool', 'complex64'];

export function bytesPerElement(dtype) {
  const format = FLOAT_FORMATS[dtype];
  if (format) return (1 + format.exponentBits + format.fractionBits) / 8;
  return { bool: 1, complex64: 8 }[dtype] ?? INTEGER_BITS[dtype] / 8;
}

const maxExponent = (dtype) => 2 ** (FLOAT_FORMATS[dtype].exponentBits - 1) - 1;
const minExponent = (dtype) => 1 - maxExponent(dtype);

/** The gap between 1 and the next value. One rounding errs by at most half of this, relatively. */
export const epsilon = (dtype) => 2 ** -FLOAT_FORMATS[dtype].fractionBits;
export const largestFinite = (dtype) => (2 - epsilon(dtype)) * 2 ** maxExponent(dtype);
export const smallestSubnormal = (dtype) => 2 ** minExponent(dtype) * epsilon(dtype);

const scratch = new DataView(new ArrayBuffer(8));

/** floor(log2(magnitude)), read from the bits because Math.log2 rounds. */
function exponentOf(magnitude) {
  scratch.setFloat64(0, magnitude);
  return (scratch.getUint16(0) >> 4) - 1023;
}

/** The gap between neighbouring values of `dtype` around `value`. */
export function spacingAt(value, dtype) {
  return 2 ** Math.max(exponentOf(Math.abs(value)), minExponent(dtype)) * epsilon(dtype);
}

function roundNumber(value, dtype) {
  if (dtype === 'float64' || value === 0 || !Number.isFinite(value)) return value;
  const spacing = spacingAt(value, dtype);
  const steps = Math.abs(value) / spacing;
  const below = Math.floor(steps);
  const roundsUp = steps - below > 0.5 || (steps - below === 0.5 && below % 2 === 1);
  const magnitude = (roundsUp ? below + 1 : below) * spacing;
  return Math.sign(value) * (magnitude > largestFinite(dtype) ? Infinity : magnitude);
}

/** Rounds in integers, since going through a float64 would round twice. */
function roundBigInt(value, dtype) {
  const magnitude = value < 0n ? -value : value;
  const droppedBits = magnitude.toString(2).length - (FLOAT_FORMATS[dtype].fractionBits + 1);
  if (droppedBits <= 0) return roundNumber(Number(value), dtype);
  const spacing = 1n << BigInt(droppedBits);
  const below = magnitude / spacing;
  const twiceRest = 2n * (magnitude % spacing);
  const roundsUp = twiceRest > spacing || (twiceRest === spacing && below % 2n === 1n);
  const rounded = Number((roundsUp ? below + 1n : below) * spacing);
  return roundNumber(value < 0n ? -rounded : rounded, dtype);
}

function saturateToInt64(value) {
  if (Number.isNaN(value)) return 0n;
  if (value >= 2 ** 63) return 2n ** 63n - 1n;
  if (value <= -(2 ** 63)) return -(2n ** 63n);
  return BigInt(Math.trunc(value));
}

function wrapInteger(integer, dtype) {
  if (dtype === 'uint8') return Number(BigInt.asUintN(8, integer));
  const wrapped = BigInt.asIntN(INTEGER_BITS[dtype], integer);
  return dtype === 'int64' ? wrapped : Number(wrapped);
}

/** What `value` becomes when it is copied into a tensor of `dtype`. */
export function castValue(value, dtype) {
  if (Array.isArray(value)) {
    if (dtype === 'complex64') return value.map((part) => castValue(part, 'float32'));
    if (dtype === 'bool') return castValue(value[0], dtype) | castValue(value[1], dtype);
    return castValue(value[0], dtype);
  }
  if (dtype === 'complex64') return [castValue(value, 'float32'), 0];
  if (dtype === 'bool') return Number(value) === 0 ? 0 : 1;
  if (dtype in INTEGER_BITS) return wrapInteger(typeof value === 'bigint' ? value : saturateToInt64(value), dtype);
  return typeof value === 'bigint' ? roundBigInt(value, dtype) : roundNumber(value, dtype);
}

export function castValues(values, dtype) {
  return Array.from(values, (value) => castValue(value, dtype));
}

/** The value that `bits` encode in a float dtype of at most 32 bits. */
export function decodeFloat(bits, dtype) {
  const { fractionBits, exponentBits } = FLOAT_FORMATS[dtype];
  const fraction = bits & (2 ** fractionBits - 1);
  const exponent = (bits >>> fractionBits) & (2 ** exponentBits - 1);
  const sign = bits >>> (fractionBits + exponentBits) ? -1 : 1;
  if (exponent === 2 ** exponentBits - 1) return fraction === 0 ? sign * Infinity : NaN;
  if (exponent === 0) return sign * fraction * smallestSubnormal(dtype);
  return sign * (1 + fraction * epsilon(dtype)) * 2 ** (exponent - maxExponent(dtype));
}

/** The bits of a value that a float dtype of at most 32 bits holds exactly. NaN becomes the positive quiet one. */
function encodeFloat(value, dtype) {
  const { fractionBits, exponentBits } = FLOAT_FORMATS[dtype];
  const infinity = (2 ** exponentBits - 1) * 2 ** fractionBits;
  if (Number.isNaN(value)) return infinity + 2 ** (fractionBits - 1);
  const sign = value < 0 || Object.is(value, -0) ? 2 ** (fractionBits + exponentBits) : 0;
  if (!Number.isFinite(value)) return sign + infinity;
  const binades = Math.max(exponentOf(Math.abs(value)) - minExponent(dtype), 0);
  return sign + binades * 2 ** fractionBits + Math.abs(value) / spacingAt(value, dtype);
}

/** The little-endian bytes of values that `dtype` holds exactly. */
export function encodeValues(values, dtype) {
  if (dtype === 'complex64') return encodeValues(values.flat(), 'float32');
  if (dtype === 'float64') return new Uint8Array(Float64Array.from(values).buffer);
  if (dtype === 'int64') return new Uint8Array(BigInt64Array.from(values).buffer);
  const Words = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array }[bytesPerElement(dtype)];
  const words = dtype in FLOAT_FORMATS ? Words.from(values, (value) => encodeFloat(value, dtype)) : Words.from(values);
  return new Uint8Array(words.buffer);
}
