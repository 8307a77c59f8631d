import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { boundarySize, checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { planLayout, readValues } from '../helpers/tensors.mjs';
import { permute, positionsOf } from '../reference/layout.mjs';

const counting = (size) => new Int32Array(size).map((_, index) => index);

deviceTest('a[:, 1:] ← a[:, :-1] reads the source first', async (t, device) => {
  const a = ws.tensor(counting(9), { shape: [3, 3], device });
  a.slice(1, 1).copyFrom(a.slice(1, 0, -1));
  t.deepEqual(await readValues(a), [0, 0, 1, 3, 3, 4, 6, 6, 7]);
});

deviceTest('a copy between two step-2 views leaves the gaps untouched', async (t, device) => {
  const [a, b] = [ws.tensor(counting(6), { device }), ws.full([6], -1, { dtype: 'int32', device })];
  b.slice(0, 0, 6, 2).copyFrom(a.slice(0, 0, 6, 2));
  t.deepEqual(await readValues(b), [0, -1, 2, -1, 4, -1]);
  a.slice(0, 0, 6, 2).copyFrom(a.slice(0, 1, 6, 2));
  t.deepEqual(await readValues(a), [1, 1, 3, 3, 5, 5]);
});

deviceTest('a long tensor shifts onto itself in both directions', async (t, device) => {
  const size = 300_000;
  for (const shift of [1, 4, 100_000]) {
    const [right, left] = [0, 1].map(() => ws.tensor(counting(size), { device }));
    right.slice(0, shift).copyFrom(right.slice(0, 0, -shift));
    left.slice(0, 0, -shift).copyFrom(left.slice(0, shift));
    assertSame(t, await right.read(), counting(size).copyWithin(shift, 0), `right by ${shift}`);
    assertSame(t, await left.read(), counting(size).copyWithin(0, shift), `left by ${shift}`);
  }
});

deviceTest('a matrix takes its own transpose, its own row, and itself', async (t, device) => {
  const shape = [257, 257];
  const a = ws.tensor(counting(257 * 257), { shape, device });
  t.is(a.copyFrom(a.transpose()).copyFrom(a), a);
  assertSame(t, await a.read(), permute(counting(a.size), shape, [1, 0]));
  const small = ws.tensor(counting(4), { shape: [2, 2], device });
  small.transpose().copyFrom(small.slice(0, 0, 1));
  t.deepEqual(await readValues(small), [0, 0, 1, 1]);
});

deviceTest('a cast between overlapping views of different dtypes reads the source first', async (t, device) => {
  const integers = ws.tensor(counting(5001), { device });
  const floats = integers.view('float32').slice(0, 1);
  floats.copyFrom(integers.slice(0, 0, -1));
  assertSame(t, await floats.read(), counting(5000));
});

deviceTest('any two views of one storage copy as if the source were read first', (t, device) => {
  const arbitraries = {
    shape: fc.tuple(fc.integer({ min: 1, max: 3 }), boundarySize({ max: 65 }), boundarySize({ max: 65 })),
    from: layoutOptions(3),
    to: layoutOptions(3),
  };
  const check = async (t, { shape, from, to }) => {
    const [source, destination] = [planLayout(shape, from), planLayout(shape, to)];
    const expected = counting(Math.max(source.storageSize, destination.storageSize));
    const storage = ws.tensor(expected, { device });
    destination.viewOf(storage).copyFrom(source.viewOf(storage));
    const origins = positionsOf(source);
    positionsOf(destination).forEach((position, index) => (expected[position] = origins[index]));
    assertSame(t, await storage.read(), expected);
  };
  return checkProperty(t, arbitraries, check, { runs: 100 });
});

deviceTest('a destination that repeats an element is refused and left as it was', async (t, device) => {
  const x = ws.tensor([1], { device });
  const repeated = x.expand([3]);
  for (const change of [(y) => y.copyFrom(ws.zeros([3], { device })), (y) => y.fill(2), (y) => y.write([2, 3, 4])]) {
    assertInvalid(t, () => change(repeated), /expected the destination to hold each element once/);
  }
  t.is(await x.item(), 1);
});

deviceTest('a copy never changes a shape', (t, device) => {
  const [none, three] = [ws.empty([0], { device }), ws.zeros([3], { device })];
  assertInvalid(t, () => none.copyFrom(three), /copyFrom: .*broadcasts to \[0\], got \[3\]/);
  assertInvalid(t, () => three.copyFrom(none), /broadcasts to \[3\], got \[0\]/);
  assertInvalid(t, () => three.copyFrom(ws.zeros([2, 3], { device })), /broadcasts to \[3\], got \[2, 3\]/);
  t.deepEqual(none.copyFrom(three.slice(0, 2)).shape, [0]);
});
