// One test for each kind of layout that has a kernel of its own, then random layouts.
import fc from 'fast-check';
import { checkCopy } from '../helpers/copies.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { boundarySize, boundarySizes, checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { DTYPES } from '../reference/cast.mjs';
import { sizeOf } from '../reference/layout.mjs';

const pairsOf = (text) => text.split(' ').map((pair) => pair.split('>'));
const PLAIN_PAIRS = pairsOf('uint8>uint8 float16>float16 float32>float32 float64>float64');
const CAST_PAIRS = pairsOf('float32>float16 float16>float32 float32>bfloat16 uint8>float32 int64>int16');
const PAIRS = [...PLAIN_PAIRS, ...CAST_PAIRS];
const ALL_PAIRS = DTYPES.flatMap((from) => DTYPES.map((to) => [from, to]));

/** Runs every case, a { shape, from, to }, with every pair of dtypes. */
function copyTest(title, pairs, cases) {
  deviceTest(title, async (t, device) => {
    for (const { shape, from, to } of cases) {
      for (const [source, destination] of pairs) {
        await checkCopy(t, { shape, device, from: { ...from, dtype: source }, to: { ...to, dtype: destination } });
      }
    }
  });
}

const onEitherSide = (shape, layout) => [
  { shape, from: layout },
  { shape, to: layout },
];

copyTest('contiguous, of every size next to a boundary', PAIRS, [
  ...[...boundarySizes({ min: 0, max: 16_385 }), 300_007].map((size) => ({ shape: [size] })),
  { shape: [] },
]);

copyTest(
  'contiguous, with either side or both out of alignment',
  PAIRS,
  [1, 15, 33, 4099].flatMap((size) =>
    [1, 2, 3, 4, 8].flatMap((offset) => [
      ...onEitherSide([size], { offset }),
      { shape: [size], from: { offset }, to: { offset } },
      { shape: [size], from: { offset }, to: { offset: 7 } },
    ]),
  ),
);

copyTest('slices of rows, of every width and pitch', PAIRS, [
  ...[2, 3, 8, 15, 16, 17, 64, 255, 1024, 1025].flatMap((width) =>
    [1, 4, 16].flatMap((padding) => onEitherSide([9, width], { padding })),
  ),
  { shape: [301, 512], from: { padding: 512 }, to: { padding: 16 } },
  { shape: [33, 64], from: { padding: 16, offset: 1 }, to: { padding: 16, offset: 2 } },
  { shape: [3, 20_000], from: { padding: 16 } },
  ...onEitherSide([5, 7, 3, 64], { order: [0, 2, 1, 3] }),
]);

const TURNED = { order: [1, 0] };
const TILE_EXTENTS = [7, 8, 33, 48, 63, 64, 65, 128, 129];

copyTest(
  'transposes with extents on both sides of each tile size',
  pairsOf('uint8>uint8 float16>float16 float32>float32 float64>float64 float32>float16'),
  TILE_EXTENTS.flatMap((rows) => TILE_EXTENTS.map((columns) => ({ shape: [rows, columns], from: TURNED }))),
);

copyTest('transposes of many tiles, with padding and offsets', PAIRS, [
  { shape: [256, 384], from: TURNED },
  { shape: [515, 259], to: TURNED },
  { shape: [130, 258], from: TURNED },
  { shape: [48, 262], from: TURNED },
  { shape: [1032, 48], from: TURNED },
  { shape: [128, 128], from: { ...TURNED, offset: 1 } },
  { shape: [128, 128], from: TURNED, to: { offset: 1 } },
  { shape: [132, 136], from: { ...TURNED, padding: 1 }, to: { padding: 8 } },
  { shape: [131, 129], from: { ...TURNED, padding: 13 }, to: { padding: 15 } },
]);

copyTest('transposes into long rows that are not whole packs', pairsOf('float16>float16 float32>float32'), [
  ...[13, 41, 64, 65, 127, 701].map((rows, turn) => ({ shape: [rows, 512 + turn], from: TURNED })),
  ...[0, 1, 2, 4, 7].map((offset) => ({
    shape: [47, 1024],
    from: { ...TURNED, offset },
    to: { offset, padding: offset },
  })),
  { shape: [3, 45, 23, 25], from: { order: [0, 2, 3, 1], padding: 2 } },
]);

copyTest('transposes with batch dims before, between and after', PAIRS, [
  ...onEitherSide([3, 65, 33], { order: [0, 2, 1] }),
  ...onEitherSide([2, 64, 14, 14], { order: [0, 2, 3, 1] }),
  ...onEitherSide([40, 3, 72], { order: [2, 1, 0] }),
  ...onEitherSide([2, 33, 3, 2, 35], { order: [3, 0, 4, 2, 1] }),
  { shape: [3, 64, 48], from: { shape: [64, 48], ...TURNED } },
]);

copyTest(
  'transposes between planes and 2 to 41 interleaved channels',
  pairsOf('uint8>uint8 float16>float16 float32>float32 float64>float64 uint8>float32 float32>float16'),
  [2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 32, 33, 40, 41].flatMap((channels) => [
    ...onEitherSide([2, channels, 1027], { order: [0, 2, 1] }),
    ...onEitherSide([channels, 512], TURNED),
  ]),
);

copyTest('transposes of few channels: whole images, padded pixels and short planes', PAIRS, [
  ...onEitherSide([2, 3, 112, 112], { order: [0, 2, 3, 1] }),
  ...onEitherSide([2, 3, 700], { order: [0, 2, 1], padding: 1 }),
  ...onEitherSide([2, 4, 700], { order: [0, 2, 1], offset: 1 }),
  ...onEitherSide([50, 3, 5], { order: [0, 2, 1] }),
  ...[127, 128, 129, 8191, 8192, 8193].flatMap((pixels) => onEitherSide([2, pixels], TURNED)),
  { shape: [2, 3, 700], from: { order: [0, 2, 1] }, to: { padding: 3, offset: 1 } },
  { shape: [2, 3, 700], from: { padding: 3, offset: 1 }, to: { order: [0, 2, 1] } },
]);

copyTest('more batches than a grid has rows', pairsOf('uint8>uint8 float32>float16'), [
  { shape: [65_537, 2, 3], from: { order: [0, 2, 1] } },
  { shape: [65_537, 4], from: { padding: 4 } },
]);

copyTest('steps, broadcasts and eight dims that do not merge', PAIRS, [
  { shape: [70_001], from: { step: 2 }, to: { step: 3 } },
  ...onEitherSide([33, 65], { ...TURNED, step: 2 }),
  { shape: [2, 3, 2, 3, 2, 3, 2, 3], from: { order: [7, 5, 3, 1, 6, 4, 2, 0] }, to: { padding: 1 } },
  ...[[], [1], [128], [37, 1], [3, 1, 128]].map((shape) => ({ shape: [3, 37, 128], from: { shape } })),
  { shape: [37, 129], from: { shape: [129] }, to: TURNED },
]);

copyTest('every pair of dtypes on every kind of layout', ALL_PAIRS, [
  { shape: [1061] },
  { shape: [261], from: { offset: 1 } },
  { shape: [5, 48], from: { padding: 16 } },
  { shape: [35, 66], from: TURNED },
  { shape: [48, 80], from: TURNED },
  { shape: [3, 300], from: TURNED },
  { shape: [3, 300], to: TURNED },
  { shape: [7, 9], from: { step: 2 } },
]);

const dtype = fc.oneof(fc.constantFrom('float32', 'float16', 'bfloat16', 'uint8'), fc.constantFrom(...DTYPES));
const extent = fc.oneof(fc.integer({ min: 1, max: 5 }), boundarySize({ max: 257 }), boundarySize({ min: 0 }));

const randomCopy = fc
  .array(extent, { minLength: 1, maxLength: 5, size: 'max' })
  .filter((shape) => sizeOf(shape.map((extent) => extent || 1)) <= 100_000)
  .chain((shape) =>
    fc.record({
      shape: fc.constant(shape),
      dtypes: fc.oneof(
        fc.tuple(dtype, dtype),
        dtype.map((same) => [same, same]),
      ),
      layouts: fc.tuple(layoutOptions(shape.length), layoutOptions(shape.length)),
      repeatedDim: fc.nat(4 * shape.length),
    }),
  );

deviceTest('random shapes, strides, offsets and dtypes', (t, device) => {
  const check = (t, { shape, dtypes, layouts, repeatedDim }) => {
    const [from, to] = layouts.map((layout, side) => ({ ...layout, dtype: dtypes[side] }));
    if (repeatedDim < shape.length) from.shape = shape.with(repeatedDim, 1);
    return checkCopy(t, { shape, device, from, to });
  };
  return checkProperty(t, randomCopy, check, { runs: 400 });
});
