import * as ws from 'warpstep';
import { device, FLOATS, make } from '../tensors.mjs';

function withGradients(inputs: ws.Tensor[], fn: () => ws.Tensor): void {
  ws.gradients(
    inputs.map((input) => ws.parameter(input)),
    () => ws.sum(fn()),
  );
}

/** One, two and three inputs, in tiles and in packs, of which the last may be ragged. */
function elementwise(dtype: ws.DType): void {
  const [upright, transposed] = [make([37, 67], dtype), make([67, 37], dtype).transpose()];
  ws.where(ws.less(ws.neg(transposed, { out: upright }), transposed), transposed, transposed);
  for (const x of [make([33, 64], dtype), make([33, 36], dtype), make([32, 29], dtype, 1), make([37, 29], dtype, 1)]) {
    ws.where(ws.less(ws.neg(x), x.slice(0, 0, 1)), x, x.slice(1, 0, 1));
  }
}

/** Tiles, whole packs, ragged packs, single elements, and rows that outgrow the registers. */
function rows(dtype: ws.DType): void {
  for (const [count, length, offset] of [
    [70, 2, 0],
    [70, 3, 0],
    [70, 7, 0],
    [70, 19, 0],
    [5, 64, 0],
    [3, 301, 1],
    [3, 1101, 0],
    [1, 33_000, 0],
  ]) {
    const [x, weight] = [make([count, length], dtype, offset), make([length], dtype)];
    withGradients([x, weight], () => ws.softmax(ws.layerNorm(x, { weight, bias: weight })));
    withGradients([x], () => ws.logSoftmax(x, { dim: 0 }));
    withGradients([x], () => ws.mul(ws.softmax(x.slice(1, 1)), 2));
    const scales = make([count, 1], dtype);
    withGradients([scales], () => ws.mul(x, scales));
    ws.argmax(x);
    for (const op of [ws.sum, ws.max]) withGradients([x], () => op(x, { dim: 1 }));
    withGradients([x], () => ws.max(x.slice(1, 1), { dim: 1 }));
  }
  const planes = make([2, 5, 264], dtype);
  withGradients([planes], () => ws.softmax(planes, { dim: 1 }));
  withGradients([planes], () => ws.max(planes, { dim: [0, 2] }));
  ws.sum(planes, { dim: [0, 2] });
  for (const length of [3, 19]) make([1501, length], dtype, 1).copyFrom(make([1501, 1], dtype));
  ws.argmax(make([70_003], dtype));
}

function columns(dtype: ws.DType): void {
  for (const shape of [
    [3, 72],
    [2001, 36],
    [1501, 37],
    [4001, 37],
  ]) {
    const x = make(shape, dtype);
    const scales = make(shape.slice(1), dtype);
    withGradients([scales], () => ws.mul(x, scales));
    ws.argmax(x, { dim: 0 });
    for (const op of [ws.sum, ws.max]) withGradients([x], () => op(x, { dim: 0 }));
  }
}

for (const dtype of FLOATS) {
  elementwise(dtype);
  rows(dtype);
  columns(dtype);
}
elementwise('int32');
const indices = ws.full([5000], 1, { dtype: 'int32', device });
ws.add(indices, ws.countPositives(indices, 2).to({ dtype: 'int32' }));
