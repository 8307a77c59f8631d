import { codesOf } from '../runtime/enums.js';

export const DTYPES = [
  'float64',
  'float32',
  'float16',
  'bfloat16',
  'float8_e5m2',
  'float8_e4m3',
  'int64',
  'int32',
  'int16',
  'int8',
  'uint64',
  'uint32',
  'uint16',
  'uint8',
  'bool',
  'complex64',
] as const;

export type DType = (typeof DTYPES)[number];

export const FLOATS: readonly DType[] = ['float64', 'float32', 'float16', 'bfloat16'];
export const WIDE_FLOATS: readonly DType[] = ['float64', 'float32'];
/** Those that ops compute with. The wider unsigned ones are for storage only. */
export const INTEGERS: readonly DType[] = ['int64', 'int32', 'int16', 'int8', 'uint8'];
export const NUMBERS: readonly DType[] = [...FLOATS, ...INTEGERS];

export const BYTES: Readonly<Record<DType, number>> = {
  float64: 8,
  float32: 4,
  float16: 2,
  bfloat16: 2,
  float8_e5m2: 1,
  float8_e4m3: 1,
  int64: 8,
  int32: 4,
  int16: 2,
  int8: 1,
  uint64: 8,
  uint32: 4,
  uint16: 2,
  uint8: 1,
  bool: 1,
  complex64: 8,
};

export const DTYPE_CODES = new Map(Object.entries(codesOf('DType', DTYPES)));

/** What sums and statistics of a float dtype are kept in. */
export function wideOf(dtype: DType): DType {
  return dtype === 'float64' ? dtype : 'float32';
}

const AT_LEAST_AS_WIDE = new Map(NUMBERS.map((dtype) => [dtype, findAtLeastAsWide(dtype)]));

/** The dtype itself, and those of its kind that hold all its values. */
export function atLeastAsWide(dtype: DType): readonly DType[] {
  return AT_LEAST_AS_WIDE.get(dtype) ?? [dtype];
}

function findAtLeastAsWide(dtype: DType): readonly DType[] {
  const kind = FLOATS.includes(dtype) ? FLOATS : INTEGERS;
  return kind.filter((other) => other === dtype || BYTES[other] > BYTES[dtype]);
}
