import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkProperty } from '../helpers/properties.mjs';
import { readValues } from '../helpers/tensors.mjs';
import { bytesLeftBy } from '../helpers/work.mjs';
import { bytesPerElement, DTYPES } from '../reference/cast.mjs';
import { broadcast, permute, sizeOf } from '../reference/layout.mjs';

const counting = (size) => Array.from({ length: size }, (_, index) => index);
const countingTensor = (shape, device) => ws.tensor(counting(sizeOf(shape)), { shape, device });

deviceTest('views share memory and allocate none', async (t, device) => {
  const x = ws.zeros([2, 3], { device });
  let corner;
  const makeViews = () => (corner = x.reshape([3, -1]).transpose().permute([1, 0]).slice(0, -1).expand([1, 1, 2]));
  t.is(bytesLeftBy(device, makeViews), 0);
  corner.fill(1);
  t.deepEqual(await readValues(x), [0, 0, 0, 0, 1, 1]);
});

deviceTest('permute, transpose and expand give the expected strides', (t, device) => {
  const x = ws.empty([2, 1, 4], { device });
  const layoutOf = (view) => `${view.shape} by ${view.strides}`;
  t.is(layoutOf(x.permute([-1, 0, 1])), '4,2,1 by 1,4,4');
  t.is(layoutOf(x.transpose()), '2,4,1 by 4,1,4');
  t.is(layoutOf(x.transpose(0, -1)), '4,1,2 by 1,4,4');
  t.is(layoutOf(x.expand([5, -1, 3, 4])), '5,2,3,4 by 0,4,0,1');
  t.deepEqual([x.isContiguous, x.transpose().isContiguous, x.transpose(0, 2).isContiguous], [true, true, false]);
});

deviceTest('reshape views what is evenly spaced and refuses what would need a copy', async (t, device) => {
  const x = countingTensor([4, 6], device);
  t.deepEqual(x.slice(1, 0, 6, 2).reshape([12]).strides, [2]);
  t.deepEqual(x.slice(1, 0, 4).reshape([2, 2, 2, 2]).strides, [12, 6, 2, 1]);
  assertSame(t, await x.transpose().reshape([2, 3, 4]).read(), permute(counting(24), [4, 6], [1, 0]));
  assertInvalid(t, () => x.transpose().reshape([24]), /reshape: .*cannot be viewed as \[24\]/);
  assertInvalid(t, () => x.slice(1, 0, 4).reshape([16]), /copy it with to\(\)/);
  t.deepEqual(x.slice(0, 0, 0).reshape([-1, 2]).shape, [0, 2]);
});

/** Each takes a tensor, its plain model and four random integers, and returns the next of both. */
const MOVES = {
  transpose(x, { values, shape }, [first, second]) {
    const [a, b] = [first % shape.length, second % shape.length];
    const dims = counting(shape.length).with(a, b).with(b, a);
    return [x.transpose(a, b), { values: permute(values, shape, dims), shape: dims.map((dim) => shape[dim]) }];
  },
  slice(x, { values, shape }, [along, first, last, pace]) {
    const [dim, start, end, step] = [along % shape.length, (first % 5) - 2, (last % 12) - 2, 1 + (pace % 3)];
    const range = counting(shape[dim]).slice(start, end);
    const kept = range.filter((_, index) => index % step === 0);
    const inner = sizeOf(shape.slice(dim + 1));
    const left = values.filter((_, index) => kept.includes(Math.floor(index / inner) % shape[dim]));
    return [x.slice(dim - shape.length, start, end, step), { values: left, shape: shape.with(dim, kept.length) }];
  },
  expand(x, { values, shape }) {
    const wider = [2, ...shape.map((extent) => (extent === 1 ? 2 : extent))];
    return [x.expand(wider), { values: broadcast(values, shape, wider), shape: wider }];
  },
  splitEvenDim(x, { values, shape }) {
    const dim = shape.findIndex((extent) => extent % 2 === 0);
    const split = dim < 0 ? [...shape, 1] : shape.toSpliced(dim, 1, shape[dim] / 2, 2);
    return [x.reshape(split), { values, shape: split }];
  },
};

deviceTest('any chain of views reads like the same steps on a plain array', (t, device) => {
  const move = fc.tuple(fc.constantFrom(...Object.keys(MOVES)), fc.array(fc.nat(59), { minLength: 4, maxLength: 4 }));
  const arbitraries = {
    shape: fc.array(fc.integer({ min: 1, max: 7 }), { minLength: 1, maxLength: 4 }),
    moves: fc.array(move, { minLength: 1, maxLength: 4 }),
  };
  const check = async (t, { shape, moves }) => {
    let [x, model] = [countingTensor(shape, device), { values: counting(sizeOf(shape)), shape }];
    for (const [name, numbers] of moves) [x, model] = MOVES[name](x, model, numbers);
    t.deepEqual(x.shape, model.shape);
    assertSame(t, await x.read(), model.values);
  };
  return checkProperty(t, arbitraries, check, { runs: 300 });
});

deviceTest('view(dtype) shows the same bits, through strides and for writing', async (t, device) => {
  const x = ws.tensor([1, 5, -2, 5], { device });
  const bits = x.slice(0, 0, 4, 2).view('int32');
  t.deepEqual(await bits.read(), Int32Array.of(0x3f800000, 0xc0000000));
  bits.fill(0x40400000);
  t.deepEqual(await readValues(x), [3, 5, 3, 5]);
  const half = ws.tensor([1], { dtype: 'float16', device });
  t.is(await half.view('bfloat16').item(), 2 ** -7);
});

deviceTest('view(dtype) takes exactly the dtypes of the same width', (t, device) => {
  for (const from of DTYPES) {
    const x = ws.empty([2], { dtype: from, device });
    for (const to of DTYPES) {
      if (bytesPerElement(from) === bytesPerElement(to)) t.is(x.view(to).dtype, to);
      else assertInvalid(t, () => x.view(to), /view: expected dtype to be \d bytes wide/);
    }
  }
});

deviceTest('to always gives a new contiguous tensor', async (t, device) => {
  const x = countingTensor([2, 3], device);
  const [same, turned] = [x.to(), x.transpose().to({ dtype: 'int8' })];
  x.fill(9);
  t.deepEqual([same.device, turned.strides], [device, [2, 1]]);
  t.deepEqual(await readValues(same), counting(6));
  t.deepEqual(await turned.read(), Int8Array.of(0, 3, 1, 4, 2, 5));
});
