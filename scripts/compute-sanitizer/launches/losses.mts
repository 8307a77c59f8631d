import * as ws from 'warpstep';
import { device, FLOATS, make } from '../tensors.mjs';

function focal(dtype: ws.DType): void {
  for (const classes of [2, 3, 4, 5, 7, 8, 11, 16, 17, 19, 25, 32, 33, 64, 1000, 1001, 1101, 2048, 130_001]) {
    const rows = classes > 1000 ? 2 : classes > 64 ? 5 : 150;
    const labels = ws.tensor(
      Int32Array.from({ length: rows }, (_, row) => ((row * 7) % (classes + 1)) - (row % 2)).map((label) =>
        Math.min(label, classes - 1),
      ),
      { device },
    );
    const [aligned, shifted] = [make([rows, classes], dtype), make([rows, classes], dtype, 1)];
    ws.softmaxFocalLossWithGrad(aligned, labels, { out: aligned });
    ws.softmaxFocalLossWithGrad(shifted, labels, { reduction: 'none' });
    if (![2, 3, 64, 1001].includes(classes)) continue;
    for (const gamma of [2, 1.5]) {
      ws.sigmoidFocalLossWithGrad(aligned, labels, {
        gamma,
        out: aligned,
        normalizer: ws.countPositives(labels, classes),
      });
      ws.sigmoidFocalLossWithGrad(aligned, labels, { gamma, out: shifted, reduction: 'none' });
    }
  }
}

for (const dtype of FLOATS) focal(dtype);
