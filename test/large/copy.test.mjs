// Copies whose indices overflow 32 bits. The data is built and checked on the device, a small slice at a time.
import * as ws from 'warpstep';
import { largeGpuTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { planLayout } from '../helpers/tensors.mjs';
import { sizeOf } from '../reference/layout.mjs';

const SLICE_ELEMENTS = 2 ** 26;

/** Element (i, j, …) is marks[0][i] + marks[1][j] + …: a small integer that every dtype holds, and never 0. */
function marksFor(shape) {
  const random = new Random(1);
  return shape.map((extent) => random.integers(extent, 1, 40));
}

/** Calls `use(slice, expected)` on each slice of x along dim 0, with the float32 values that belong there. */
function forEachSlice(x, marks, use) {
  const { shape, device } = x;
  const [first, ...others] = marks.map((values, dim) =>
    ws.tensor(values, { shape: shape.map((extent, own) => (own === dim ? extent : 1)), device }),
  );
  const rest = others.reduce((a, b) => ws.add(a, b));
  const rows = Math.ceil(SLICE_ELEMENTS / rest.size);
  for (let start = 0; start < shape[0]; start += rows) {
    ws.scope(() => void use(x.slice(0, start, start + rows), ws.add(first.slice(0, start, start + rows), rest)));
  }
}

function allocate(shape, device, { dtype = 'uint8', ...options }) {
  const layout = planLayout(shape, options);
  return layout.viewOf(ws.zeros([layout.storageSize], { dtype, device }));
}

function squaredError(x, marks) {
  const total = ws.zeros([], { device: x.device });
  forEachSlice(x, marks, (slice, expected) => {
    const error = ws.add(ws.mul(expected, -1), slice.to({ dtype: 'float32' }));
    ws.sum(ws.mul(error, error), { out: total, accumulate: true });
  });
  return total.readSync()[0];
}

function lastElementOf(x) {
  return x.shape.reduce((view, _, dim) => view.slice(dim, -1), x).readSync('float64')[0];
}

function largeCopyTest(title, shape, from = {}, to = {}) {
  largeGpuTest(`${title}, ${sizeOf(shape)} elements`, (t, device) => {
    const marks = marksFor(shape);
    const last = marks.reduce((total, values) => total + values.at(-1), 0);
    ws.scope(() => {
      const [source, destination] = [allocate(shape, device, from), allocate(shape, device, to)];
      forEachSlice(source, marks, (slice, expected) => slice.copyFrom(expected));
      destination.copyFrom(source);
      t.is(squaredError(destination, marks), 0);
      t.is(lastElementOf(destination), last);
      t.is(lastElementOf(destination.fill(0)), 0);
    });
  });
}

// Just past 2^31 a signed index fails, and just past 2^32 an unsigned one.
for (const rows of [32_771, 65_539]) {
  const matrix = [rows, 65_537];
  largeCopyTest('contiguous', matrix);
  largeCopyTest('unaligned', matrix, { offset: 1 }, { offset: 2 });
  largeCopyTest('float32 to float16', matrix, { dtype: 'float32' }, { dtype: 'float16' });
  largeCopyTest('a rare cast', matrix, { dtype: 'int8' }, { dtype: 'int16' });
  largeCopyTest('slices of rows', [rows, 65_536], { padding: 16 });
  largeCopyTest('a transpose', matrix, { order: [1, 0] });
  largeCopyTest(
    'a transpose of even extents with a cast',
    [rows + 125, 65_536],
    { order: [1, 0] },
    { dtype: 'float16' },
  );
  largeCopyTest('batched transposes', [rows, 257, 256], { order: [0, 2, 1] });
  largeCopyTest('three channels to planes', [rows, 21_846, 3], {}, { order: [2, 0, 1] });
  largeCopyTest('steps', matrix, { step: 2 });
}
largeCopyTest('few elements that span more than 2^32', [5, 64], { padding: 2 ** 30 + 1 }, { padding: 2 ** 30 + 16 });
