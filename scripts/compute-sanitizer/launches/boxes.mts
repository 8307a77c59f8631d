import * as ws from 'warpstep';
import { device, FLOATS, make } from '../tensors.mjs';

/** Each box overlaps the next by half. */
function row(count: number, dtype: ws.DType): ws.Tensor {
  const corners = Array.from({ length: count }, (_, i) => [2 * (i % 9), 0, 2 * (i % 9) + 6, 1]);
  return ws.tensor(corners, { dtype, device });
}

for (const dtype of ['float32', 'float64'] as const) {
  ws.matchAnchors(row(301, dtype), row(70, dtype).reshape([2, 35, 4]), make([2, 35], 'int32'), { classes: 2 });
  ws.nms(row(1101, dtype), make([1101], dtype), { iou: 0.4, labels: make([1101], 'int32') });
}

for (const channels of [1, 2, 3, 4, 8, 16])
  ws.upsampleNearest2d(make([1, 3, 5, channels], 'uint8').permute([0, 3, 1, 2]), { size: [5, 19] });

for (const dtype of FLOATS) {
  const inputs = [
    make([1, 3, 4, 8], dtype).permute([0, 3, 1, 2]),
    make([3, 23, 3, 3], dtype),
    make([1, 3, 3, 5], dtype, 1),
  ];
  for (const x of inputs.map((input) => ws.parameter(input)))
    ws.gradients([x], () => ws.sum(ws.upsampleNearest2d(x.value, { size: [5, 7] })), { accumulate: true });
}
