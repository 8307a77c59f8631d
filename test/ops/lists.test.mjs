import fc from 'fast-check';
import * as ws from 'warpstep';
import { ADAM_SIZES } from '../helpers/adam-cases.mjs';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { ALIGNED, assertFencesIntact, fenced } from '../helpers/kernels.mjs';
import { boundarySize, checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor, readValues } from '../helpers/tensors.mjs';
import { castValues, DTYPES, FLOAT_FORMATS, largestFinite, smallestSubnormal } from '../reference/cast.mjs';

const ALL_FLOATS = Object.keys(FLOAT_FORMATS);
const flagOf = (device, value) => ws.full([1], value, { dtype: 'int32', device });

function flagAfterCheck(device, tensors, options, initial = 0) {
  const flag = flagOf(device, initial);
  ws.checkFinite(tensors, flag, options);
  return flag.item();
}

for (const dtype of ALL_FLOATS) {
  deviceTest(`checkFinite finds one bad ${dtype} anywhere, and passes extreme finite ones`, async (t, device) => {
    const extremes = [largestFinite(dtype), -largestFinite(dtype), smallestSubnormal(dtype), -0];
    const values = Array.from({ length: 4101 }, (_, i) => extremes[i % 4]);
    for (const offset of [ALIGNED, 1]) {
      const [clean, tensor] = [ws.zeros([2049], { device }), fenced(values, { dtype, device, offset })];
      for (const [turn, position] of [0, 1, 7, 255, 2047, 2048, 4099, 4100].entries()) {
        const element = tensor.slice(0, position, position + 1).fill([NaN, Infinity, -Infinity][turn % 3]);
        t.is(await flagAfterCheck(device, [clean, tensor, clean]), 1, `at ${position}`);
        t.is(await flagAfterCheck(device, [tensor.slice(0, 0, position), tensor.slice(0, position + 1)]), 0);
        element.fill(values[position]);
      }
    }
  });
}

deviceTest('checkFinite looks at every stride-th element of each tensor, and at no other', async (t, device) => {
  for (const stride of [2, 3, 1000, 2048, 2049, 5000, 2 ** 40]) {
    const values = Array.from({ length: 7001 }, (_, i) => (i % stride === 0 ? 1 : NaN));
    const [first, second] = ['float8_e5m2', 'float32'].map((dtype) => fenced(values, { dtype, device }));
    t.is(await flagAfterCheck(device, [first, second], { stride }), 0, `stride ${stride}`);
    const last = 7000 - (7000 % stride);
    second.slice(0, last, last + 1).fill(Infinity);
    t.is(await flagAfterCheck(device, [first, second], { stride }), 1, `stride ${stride}`);
  }
});

deviceTest('checkFinite resets the flag only with clear', async (t, device) => {
  const [clean, spoilt] = [ws.zeros([50_000], { device }), ws.full([1], NaN, { device })];
  t.is(await flagAfterCheck(device, [clean], {}, 1), 1);
  t.is(await flagAfterCheck(device, [clean], { clear: true }, 1), 0);
  t.is(await flagAfterCheck(device, [], { clear: true }, 1), 0);
  t.is(await flagAfterCheck(device, [spoilt, clean], { clear: true }, 0), 1);
  t.is(await flagAfterCheck(device, [clean, spoilt], { clear: true }, 1), 1);
});

deviceTest('checkFinite sees only the elements of a strided view, among thousands of tensors', async (t, device) => {
  const pairs = ws.full([2000, 2], NaN, { device });
  const finite = pairs.slice(1, 0, 1).fill(1);
  const singles = Array.from({ length: 2000 }, (_, row) => finite.slice(0, row, row + 1));
  t.is(await flagAfterCheck(device, [finite, ...singles]), 0);
  t.is(await flagAfterCheck(device, [...singles, pairs.slice(1, 1)]), 1);
});

deviceTest('copyMany casts between all floats, at every size and alignment', async (t, device) => {
  const random = new Random();
  const specials = [1e-24, 1.125, 1.1251, 1.375, 61440, Infinity, NaN, -0];
  const pairs = ALL_FLOATS.flatMap((from) => ALL_FLOATS.map((to) => ({ from, to })));
  const specs = [
    ...ADAM_SIZES.map((size) => ({ from: 'float32', to: 'float16', size })),
    ...[[], [1, ALIGNED], [ALIGNED, 3]].flatMap((offsets) => pairs.map((pair) => ({ ...pair, size: 2059, offsets }))),
  ];
  const entries = specs.map(({ from, to, size, offsets = [] }) => {
    const values = castValues([...specials, ...random.values(size)].slice(0, size), from);
    return {
      source: fenced(values, { dtype: from, device, offset: offsets[0] }),
      destination: fenced(Array(size).fill(3), { dtype: to, device, offset: offsets[1] }),
      expected: castValues(values, to),
      label: `${size} of ${from} to ${to} at [${offsets}]`,
    };
  });
  const [sources, destinations] = ['source', 'destination'].map((key) => entries.map((entry) => entry[key]));
  ws.copyMany(sources, destinations);
  for (const { destination, expected, label } of entries) assertSame(t, await destination.read(), expected, label);
  await assertFencesIntact(t, destinations);
});

const SIDE = fc.record({ dtype: fc.constantFrom(...DTYPES), layout: layoutOptions(2) });
const PAIR = fc.record({ shape: fc.tuple(fc.nat(3), boundarySize({ max: 1025 })), from: SIDE, to: SIDE });

deviceTest('copyMany takes any dtypes and strides, unless skipIf is set', (t, device) =>
  checkProperty(
    t,
    { pairs: fc.array(PAIR, { maxLength: 4 }), flag: fc.constantFrom(undefined, 0, 1) },
    async (t, { pairs, flag }) => {
      const random = new Random();
      const create = (shape, { dtype, layout }) => {
        const values = random.values(shape[0] * shape[1], dtype, { std: 50 });
        return { values, tensor: makeTensor(values, { shape, dtype, device, ...layout }) };
      };
      const [sources, destinations] = ['from', 'to'].map((side) => pairs.map((pair) => create(pair.shape, pair[side])));
      const skipIf = flag === undefined ? undefined : flagOf(device, flag);
      ws.copyMany(...[sources, destinations].map((list) => list.map(({ tensor }) => tensor)), { skipIf });
      t.pass();
      for (const [index, { tensor, values }] of destinations.entries()) {
        assertSame(t, await readValues(tensor), flag ? values : castValues(sources[index].values, tensor.dtype));
      }
    },
  ),
);

deviceTest('copyMany reads every source before it writes', async (t, device) => {
  const [a, b] = [1, 2].map((level) => ws.full([5000], level, { device }));
  ws.copyMany([a, b], [b, a]);
  assertSame(t, await a.read(), Array(5000).fill(2));
  assertSame(t, await b.read(), Array(5000).fill(1));
});

deviceTest('copyMany takes thousands of pairs', async (t, device) => {
  const values = Float32Array.from({ length: 6000 }, (_, i) => i);
  const [source, destination] = [ws.tensor(values, { device }), ws.zeros([6000], { dtype: 'float64', device })];
  const triples = (tensor) => Array.from({ length: 2000 }, (_, i) => tensor.slice(0, 3 * i, 3 * i + 3));
  ws.copyMany(triples(source), triples(destination));
  assertSame(t, await destination.read(), values);
});

deviceTest('bad arguments are named, and change nothing', async (t, device) => {
  const [flag, ones, zeros] = [flagOf(device, 0), ws.full([4], 1, { device }), ws.zeros([4], { device })];
  assertInvalid(t, () => ws.checkFinite(ones, flag), /^checkFinite: expected tensors to be an array/);
  assertInvalid(t, () => ws.checkFinite([ones, flag], flag), /dtype of tensors\[1\] .*got 'int32'/);
  assertInvalid(t, () => ws.checkFinite([ones], zeros), /dtype of flag to be int32, got 'float32'/);
  assertInvalid(t, () => ws.checkFinite([ones], zeros.view('int32')), /flag to be a tensor of one element/);
  assertInvalid(t, () => ws.checkFinite([ones], flag, { stride: 0 }), /stride .*got 0/);
  assertInvalid(t, () => ws.copyMany([ones, ones], [zeros]), /^copyMany: .*length of destinations to be 2.*got 1/);
  assertInvalid(t, () => ws.copyMany([ones, ones], [zeros, flag]), /shape of destinations\[1\] to be \[4\], got \[1\]/);
  assertInvalid(t, () => ws.copyMany([ones, ones], [zeros, zeros]), /destinations\[0\] and destinations\[1\] overlap/);
  assertInvalid(t, () => ws.copyMany([ones], [zeros], { onlyIf: flag }), /unknown option 'onlyIf'/);
  assertSame(t, await zeros.read(), [0, 0, 0, 0]);
});
