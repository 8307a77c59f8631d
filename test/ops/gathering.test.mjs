// concat, indexSelect's gradient, and the general ops in a graph.
import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertInvalid, assertRejects, assertSame } from '../helpers/assertions.mjs';
import { backward } from '../helpers/backward.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { assertSameBits, bitsOf } from '../helpers/kernels.mjs';
import { checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor, readValues } from '../helpers/tensors.mjs';
import { castValue, DTYPES, FLOAT_DTYPES } from '../reference/cast.mjs';
import { sizeOf } from '../reference/layout.mjs';

deviceTest('concat joins any dtype along any dim, in any layouts', (t, device) => {
  const arbitraries = {
    dtype: fc.constantFrom(...DTYPES),
    dim: fc.nat(2),
    parts: fc.array(fc.record({ extent: fc.constantFrom(0, 1, 3, 8), layout: layoutOptions(3) }), {
      minLength: 1,
      maxLength: 3,
    }),
  };
  const check = async (t, { dtype, dim, parts }) => {
    const [random, base] = [new Random(parts.length), [2, 3, 8]];
    const shapes = parts.map(({ extent }) => base.with(dim, extent));
    const values = shapes.map((shape) => random.values(sizeOf(shape), dtype));
    const tensors = parts.map(({ layout }, i) => makeTensor(values[i], { shape: shapes[i], dtype, device, ...layout }));
    const result = ws.concat(tensors, { dim });
    t.deepEqual(
      result.shape,
      base.with(
        dim,
        parts.reduce((all, { extent }) => all + extent, 0),
      ),
    );
    const slabs = sizeOf(base.slice(0, dim));
    const slabOf = (all, slab) => all.slice((slab * all.length) / slabs, ((slab + 1) * all.length) / slabs);
    assertSame(
      t,
      await readValues(result),
      Array.from({ length: slabs }, (_, slab) => values.flatMap((all) => slabOf(all, slab))).flat(),
    );
  };
  return checkProperty(t, arbitraries, check);
});

/** Values that every dtype holds, with a period that no width shares. */
const pattern = (size, start = 0) => Int8Array.from({ length: size }, (_, at) => ((start + at) % 113) + 1);
const DTYPE_OF_EACH_WIDTH = ['uint8', 'float16', 'float32', 'float64'];

deviceTest('concat and slices keep rows whole, whatever their widths and however many', async (t, device) => {
  for (const [rows, widths, margin] of [
    [301, [171, 17], 0],
    [1500, [16, 19, 33], 3],
    [700, [1, 2, 5], 1],
    [700, [6, 2], 0],
    [401, [1, 90, 1, 2, 3], 1],
    [300, [48, 16], 16],
    [2, [17_001, 9001], 1],
    [1, [9001, 7, 20], 0],
    [1, Array(35).fill(21), 0],
    [9, Array(35).fill(21), 0],
  ]) {
    const values = widths.map((width, i) => pattern(rows * (width + margin), 7 * i));
    const rowOf = (i, row) => [...values[i].subarray(row * (widths[i] + margin) + margin).subarray(0, widths[i])];
    const joined = (parts) => Array.from({ length: rows }, (_, row) => parts.map((i) => rowOf(i, row))).flat(2);
    const [all, first] = [joined([...widths.keys()]), joined([0])];
    for (const dtype of DTYPE_OF_EACH_WIDTH) {
      const parts = widths.map((width, i) =>
        ws.tensor(values[i], { shape: [rows, width + margin], dtype, device }).slice(1, margin),
      );
      const label = `${dtype} ${rows} rows of ${widths}`;
      const result = ws.concat(parts, { dim: 1 });
      assertSame(t, await result.read(), all, label);
      const cut = ws.empty(parts[0].shape, { dtype, device }).copyFrom(result.slice(1, 0, widths[0]));
      assertSame(t, await cut.read(), first, label);
    }
  }
});

deviceTest('indexSelect keeps rows whole, and zeroes those of bad indices', async (t, device) => {
  const random = new Random(4);
  for (const [width, count] of [
    [3, 2500],
    [17, 2500],
    [16, 2500],
    [235, 150],
    [17_001, 4],
    [16_400, 4],
  ]) {
    const values = pattern(5 * width);
    const picks = random.integers(count, 0, 5).with(2, 5);
    const rowOf = (pick) => (pick < 5 ? [...values.subarray(pick * width, (pick + 1) * width)] : Array(width).fill(0));
    const expected = picks.flatMap(rowOf);
    for (const dtype of DTYPE_OF_EACH_WIDTH) {
      const table = ws.tensor(values, { shape: [5, width], dtype, device });
      const picked = ws.indexSelect(table, ws.tensor(picks, { dtype: 'int32', device }));
      await assertRejects(t, ws.synchronize(device), 'ERR_INVALID_ARGUMENT', /got 5 at position 2/);
      assertSame(t, await picked.read(), expected, `${dtype} rows of ${width}`);
    }
  }
});

deviceTest('indexSelect picks from a table that outgrows the cache', async (t, device) => {
  const [rows, width, count] = [33_000, 192, 33_003];
  const cells = new Int32Array(rows * width).map((_, at) => at);
  const picks = Int32Array.from(new Random(5).integers(count, 0, rows)).fill(-1, 70, 71);
  const picked = ws.indexSelect(ws.tensor(cells, { shape: [rows, width], device }), ws.tensor(picks, { device }));
  await assertRejects(t, ws.synchronize(device), 'ERR_INVALID_ARGUMENT', /got -1 at position 70/);
  const expectedAt = (row, column) => (picks[row] < 0 ? 0 : picks[row] * width + column);
  const isWrong = (cell, at) => cell !== expectedAt(Math.floor(at / width), at % width);
  t.is((await picked.read()).findIndex(isWrong), -1);
});

deviceTest('concat widens, keeps channels-last, and may write over its inputs', async (t, device) => {
  const image = (channels, dtype) => ws.zeros([2, 4, 5, channels], { dtype, device }).permute([0, 3, 1, 2]);
  const joined = ws.concat([image(1, 'float16'), image(3, 'bfloat16')], { dim: 1 });
  t.deepEqual([joined.dtype, joined.strides], ['float32', image(4).strides]);
  const x = ws.tensor([1, 2, 3], { device });
  t.deepEqual(await readValues(ws.concat([x.slice(0, 1), x.slice(0, 0, 1)], { out: x })), [2, 3, 1]);
  for (const [call, message] of [
    [() => ws.concat([]), /^concat: expected tensors to be an array of at least one Tensor, got \[\]/],
    [() => ws.concat([x, joined]), /^concat: expected the shape of tensors\[1\] to be \[3\] in all but dim 0/],
    [() => ws.concat([x, x.to({ dtype: 'int32' })]), /^concat: expected the dtype of tensors\[1\] .*, got 'int32'/],
    [() => ws.concat([x], { dim: 1 }), /^concat: expected dim .*, got 1/],
  ]) {
    assertInvalid(t, call, message);
  }
});

deviceTest('indexSelect’s gradient sums each row’s terms, for many rows or many repeats', async (t, device) => {
  const random = new Random(1);
  for (const [rows, width, count] of [
    [50_257, 1, 16_384],
    [300, 16, 2001],
    [3, 8, 5000],
    [256, 5, 700],
    [70_000, 1, 140_001],
    [2, 1, 300_001],
    [40, 19, 4097],
    [900, 19, 300],
    [4, 8, 0],
  ]) {
    // Cubing makes the first rows common, like the words of a text. Small integers sum exactly.
    const picks = Array.from({ length: count }, () => Math.floor(rows * random.uniform() ** 3));
    const grads = Int8Array.from(random.integers(count * width, -3, 4));
    const sums = new Float64Array(rows * width);
    grads.forEach((grad, at) => (sums[picks[Math.floor(at / width)] * width + (at % width)] += grad));
    const indices = ws.tensor(Int32Array.from(picks), { device });
    for (const dtype of rows > 1000 ? ['float32'] : FLOAT_DTYPES) {
      const table = ws.zeros([rows, width], { dtype, device });
      const [gradient] = backward([table], ws.tensor(grads, { shape: [count, width], dtype, device }), () =>
        ws.indexSelect(table, indices),
      );
      assertSame(
        t,
        await gradient.read(),
        sums.map((value) => castValue(value, dtype)),
        `${dtype} [${rows}, ${width}]`,
      );
    }
  }
});

deviceTest('indexSelect’s gradient adds to a wider or strided grad, and skips a bad index', async (t, device) => {
  const value = ws.zeros([3, 8], { dtype: 'bfloat16', device });
  const lossOf = (picks) => () => ws.sum(ws.indexSelect(value, ws.tensor(picks, { dtype: 'int32', device })));
  const rowsOf = (...levels) => levels.flatMap((level) => Array(8).fill(level));
  for (const dtype of ['float32', 'float64']) {
    for (const grad of [ws.full([3, 8], 0.5, { dtype, device }), ws.full([8, 3], 0.5, { dtype, device }).transpose()]) {
      ws.gradients([{ value, grad }], lossOf([0, ...Array(301).fill(2)]), { accumulate: true });
      t.deepEqual(await readValues(grad), rowsOf(1.5, 0.5, 301.5));
    }
  }
  const odd = { value: ws.zeros([3, 11], { dtype: 'float16', device }), grad: ws.full([3, 11], 0.5, { device }) };
  const picks = ws.tensor([0, ...Array(301).fill(2)], { dtype: 'int16', device });
  ws.gradients([odd], () => ws.sum(ws.indexSelect(odd.value, picks)), { accumulate: true });
  t.deepEqual(
    await readValues(odd.grad),
    [1.5, 0.5, 301.5].flatMap((level) => Array(11).fill(level)),
  );
  const parameter = ws.parameter(value);
  ws.gradients([parameter], lossOf([1, -1, 3]));
  await assertRejects(t, ws.synchronize(device), 'ERR_INVALID_ARGUMENT', /^indexSelect: /);
  t.deepEqual(await readValues(parameter.grad), rowsOf(0, 1, 0));
});

deviceTest('a replay of the general ops and their gradients gives the bits of a call', async (t, device) => {
  const [table, weight] = [[40, 64], [64]].map((shape, seed) => ws.parameter(ws.randn(shape, { seed, device })));
  const indices = ws.zeros([3000], { dtype: 'int32', device });
  const step = () =>
    ws.gradients([table, weight], () => {
      const x = ws.layerNorm(ws.indexSelect(table.value, indices), { weight: weight.value });
      const logs = ws.logSoftmax(ws.concat([ws.gelu(x), ws.where(ws.less(x, 0), x, 1)], { dim: 1 }));
      return ws.sub(ws.mean(ws.max(logs, { dim: 0 })), ws.mean(logs));
    });
  const graph = ws.Graph.capture(() => void step(), device);
  indices.write(Int32Array.from(new Random(2).integers(3000, 0, 40)));
  const grads = { table: table.grad, weight: weight.grad };
  graph.replay();
  const replayed = await bitsOf(grads);
  t.true((await weight.grad.read()).every((grad) => grad !== 0 && Number.isFinite(grad)));
  step();
  assertSameBits(t, await bitsOf(grads), replayed);
  graph.dispose();
});
