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
    [70, 19, 0],
    [5, 64, 0],
    [3, 301, 1],
    [2, 33_000, 0],
  ]) {
    const [x, weight] = [make([count, length], dtype, offset), make([length], dtype)];
    withGradients([x, weight], () => ws.softmax(ws.layerNorm(x, { weight, bias: weight })));
    withGradients([x], () => ws.logSoftmax(x, { dim: 0 }));
    withGradients([x], () => ws.mul(ws.softmax(x.slice(1, 1)), 2));
    ws.argmax(x);
  }
  ws.argmax(make([70_003], dtype));
}

function columns(dtype: ws.DType): void {
  for (const shape of [
    [3, 72],
    [2001, 36],
    [1501, 37],
  ]) {
    for (const op of [ws.sum, ws.argmax]) op(make(shape, dtype), { dim: 0 });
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
