// The shapes around those of rows.mts, where a kernel tuned for round numbers would fall off a cliff.
import { type Case, nameOf } from './builder.mjs';
import { ROWS } from '../rows.mjs';
import { sizeOf } from '../workloads/data.mjs';
import { bytesPerElement } from '../workloads/reference.mjs';
import type { DType } from 'warpstep';
import type { Spec } from '../workloads/index.mjs';

export type Loss = 'sigmoid' | 'softmax';
export interface Offsets {
  inputOffset?: number;
  outputOffset?: number;
}

// What each case moves at least: several times any L2 cache.
const BYTES = 2 ** 28;

const UNALIGNED: Offsets[] = [
  { inputOffset: 1, outputOffset: 0 },
  { inputOffset: 0, outputOffset: 1 },
  { inputOffset: 1, outputOffset: 1 },
  { inputOffset: 3, outputOffset: 6 },
];

function named(
  kind: string,
  details: (string | false | undefined)[],
  spec: Spec,
  { inputOffset, outputOffset }: Offsets = {},
): Case {
  const words = [kind, ...details, inputOffset && `in+${inputOffset}`, outputOffset && `out+${outputOffset}`];
  return { name: nameOf(words), family: 'neighbours of the rows', spec };
}

/** The smallest odd count of items that moves `BYTES`. */
const oddCount = (bytesPerItem: number) => Math.ceil(BYTES / bytesPerItem) | 1;

/** float32 and one 16-bit dtype. The two take turns by pairs, so that each meets odd and even sizes. */
const dtypesFor = (index: number): DType[] => ['float32', index & 2 ? 'bfloat16' : 'float16'];

const CLASSES = [
  ...[2, 3, 4, 7, 10, 19, 32, 33, 64, 65, 80, 91, 128, 129, 256, 365, 512, 1001, 1024, 1203, 2048, 4095, 4096, 8193],
  ...[16384, 21843, 32000, 32769, 50304, 65537, 128256, 131073, 262143, 262144],
];

function focal(kind: Loss, classes: number, dtype: DType, extra: Offsets & { gamma?: number } = {}): Case {
  const shape = [oddCount(2 * classes * bytesPerElement(dtype)), classes];
  const details = [dtype, shape.join('x'), extra.gamma !== undefined && `gamma ${extra.gamma}`];
  return named(kind, details, { op: 'focal', kind, shape, dtype, labels: 'int32', ...extra }, extra);
}

const focalCases = (kind: Loss, usualClasses: number[]): Case[] => [
  ...CLASSES.flatMap((classes, i) => dtypesFor(i).map((dtype) => focal(kind, classes, dtype))),
  ...usualClasses.flatMap((classes) => [
    ...dtypesFor(0).flatMap((dtype) => [0, 1.5].map((gamma) => focal(kind, classes, dtype, { gamma }))),
    ...UNALIGNED.map((offsets, i) => focal(kind, classes, i === 3 ? 'float32' : 'float16', offsets)),
  ]),
];

// [channels, height, width]
const FEATURE_MAPS = [
  [3, 223, 223],
  [4, 299, 299],
  [7, 111, 113],
  [32, 149, 149],
  [63, 57, 57],
  [64, 75, 75],
  [100, 35, 35],
  [255, 27, 27],
  [512, 13, 13],
  [1001, 17, 17],
  [2048, 7, 7],
  [4095, 5, 5],
  [4096, 3, 3],
  [1000, 1, 1],
  [4095, 1, 1],
];

function batchNorm(map: number[], dtype: DType, channelsLast: boolean, offsets?: Offsets): Case {
  // Counted by its four tensors rather than its eight passes, or the second reads would all come from L2.
  const shape = [oddCount(4 * sizeOf(map) * bytesPerElement(dtype)), ...map];
  const family = `batch norm ${channelsLast ? 'NHWC' : 'NCHW'}`;
  return named(family, [dtype, shape.join('x')], { op: 'batchNorm', shape, dtype, channelsLast, ...offsets }, offsets);
}

const batchNormCases = [false, true].flatMap((channelsLast) => [
  // With a plane of one value the layouts are the same.
  ...FEATURE_MAPS.filter(([, height]) => height > 1 || channelsLast).flatMap((map, i) =>
    dtypesFor(i).map((dtype) => batchNorm(map, dtype, channelsLast)),
  ),
  ...dtypesFor(0).map((dtype) => batchNorm([256, 56, 56], dtype, channelsLast, { inputOffset: 1 })),
]);

function adam(size: number, mixed: boolean, offsets?: Offsets): Case {
  const sizes = Array.from({ length: Math.ceil(BYTES / (28 * size)) }, () => size);
  const spec: Spec = { op: 'adam', sizes, mixed, skipNonFinite: mixed, ...offsets };
  return named(mixed ? 'mixed step' : 'AdamW', [`${sizes.length} of ${size}`], spec, offsets);
}

const adamCases = [false, true].flatMap((mixed) => [
  ...[2 ** 24 + 1, 1000003, 65537, 8191, 2049].map((size) => adam(size, mixed)),
  ...UNALIGNED.map((offsets) => adam(1000003, mixed, offsets)),
]);

/** `item` is the source's shape without its first extent. */
function copy(item: number[], from: DType, to: DType, permute?: number[], offsets?: Offsets): Case {
  const shape = [oddCount(sizeOf(item) * (bytesPerElement(from) + bytesPerElement(to))), ...item];
  const details = [from === to ? from : `${from} to ${to}`, shape.join('x'), permute && `as ${permute.join('')}`];
  return named(permute ? 'transpose' : 'cast', details, { op: 'copy', shape, from, to, permute, ...offsets }, offsets);
}

const CASTS: [DType, DType][] = [
  ['float32', 'float16'],
  ['float16', 'float32'],
  ['float32', 'float8_e5m2'],
  ['float32', 'float32'],
  ['float32', 'bfloat16'],
  ['bfloat16', 'float32'],
  ['float16', 'bfloat16'],
  ['float16', 'float8_e5m2'],
  ['float8_e5m2', 'float16'],
  ['float64', 'float32'],
  ['uint8', 'float16'],
  ['uint8', 'float32'],
];

const castCases = [
  ...CASTS.map(([from, to]) => copy([], from, to)),
  ...CASTS.slice(0, 4).flatMap(([from, to]) => UNALIGNED.map((offsets) => copy([], from, to, undefined, offsets))),
];

const [SWAP, TO_NHWC, TO_NCHW] = [
  [1, 0],
  [0, 2, 3, 1],
  [0, 3, 1, 2],
];

const transposeCases = [
  ...dtypesFor(0).flatMap((dtype) => [
    ...[3, 33, 1000, 8191, 8192, 50257].map((columns) => copy([columns], dtype, dtype, SWAP)),
    ...UNALIGNED.slice(0, 3).map((offsets) => copy([64, 56, 56], dtype, dtype, TO_NHWC, offsets)),
    ...[0, 4, 7, 10].map((i) => copy(FEATURE_MAPS[i], dtype, dtype, TO_NHWC)),
    copy([27, 27, 255], dtype, dtype, TO_NCHW),
    copy([223, 223, 3], 'uint8', dtype, TO_NCHW),
    copy([224, 224, 4], 'uint8', dtype, TO_NCHW),
  ]),
  copy([8191], 'float32', 'float16', SWAP),
  copy([8191], 'bfloat16', 'float32', SWAP),
];

export const NEIGHBOURS = [
  ...focalCases('sigmoid', [80]),
  ...focalCases('softmax', [19, 1000, 50257]),
  ...batchNormCases,
  ...adamCases,
  ...castCases,
  ...transposeCases,
];

const GROWN = /ResNet|sigmoid focal f16|softmax focal f32|batch norm f16 8x|cast f32 to f16|transpose f16/;

/** One row of each op, to be timed again at ten times its size. */
export const GROWTH_CASES = ROWS.filter(({ name }) => GROWN.test(name)).map(({ name, spec }) => ({
  name: `growth of ${name}`,
  spec,
}));
