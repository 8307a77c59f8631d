import * as ws from 'warpstep';
import { device, FLOATS, make } from '../tensors.mjs';

function selectWithGradient(table: ws.Tensor, count: number): void {
  ws.gradients([ws.parameter(table)], () => ws.sum(ws.indexSelect(table, make([count], 'int32'))));
}

// Whole and odd rows, with more rows than indices and fewer.
for (const dtype of FLOATS) {
  selectWithGradient(make([1300, 8], dtype), 601);
  selectWithGradient(make([2, 13], dtype), 4601);
}
// Enough tiles that the sort counts them in groups.
selectWithGradient(make([2, 1], 'float32'), 270_000);

// A table that is read in slabs.
ws.indexSelect(make([33_000, 192], 'float32'), make([33_003], 'int32'));

// Each unit, spliced packs, and rows of nothing.
const indices = ws.full([5000], 1, { dtype: 'int64', device });
for (const length of [16, 8, 4, 2, 1, 19, 0]) {
  ws.indexSelect(make([2, length], 'uint8'), indices);
  const part = make([1001, length], 'uint8');
  ws.concat([part, part, part], { dim: 1 }).slice(1, length).to();
}
