import * as ws from 'warpstep';
import { device, FLOATS, make } from '../tensors.mjs';

function glue(dtype: ws.DType): void {
  for (const x of [make([64, 64], dtype), make([37, 29], dtype, 1)]) {
    ws.add(x, x);
    ws.mul(x, x.slice(0, 0, 1));
    ws.softmax(x);
    ws.argmax(x);
    ws.sum(x, { dim: 0 });
  }
  ws.sum(ws.randn([100_003], { dtype, device }));
}

for (const dtype of FLOATS) glue(dtype);
const indices = make([5000], 'int32');
ws.add(indices, ws.countPositives(indices, 2).to({ dtype: 'int32' }));
for (const length of [16, 8, 4, 2, 1]) ws.indexSelect(make([2, length], 'uint8'), indices);
