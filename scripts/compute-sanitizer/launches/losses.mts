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
    ws.softmaxFocalLoss(shifted, labels);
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

function planesAndTargets(dtype: ws.DType): void {
  for (const [classes, pixels] of [
    [3, 36],
    [3, 37],
    [40, 36],
    [150, 5],
    [1025, 2],
    [2000, 2],
  ]) {
    const [logits, labels] = [make([2, classes, pixels], dtype), make([2, pixels], 'int64')];
    for (const reduction of ['mean', 'none'] as const) {
      ws.sigmoidFocalLossWithGrad(logits, labels, { dim: 1, reduction });
      ws.softmaxFocalLossWithGrad(logits, labels, { dim: 1, reduction });
    }
    ws.crossEntropyWithGrad(logits, logits, { dim: 1 });
    for (const gamma of [2, 1]) ws.softmaxFocalLossWithGrad(logits, logits, { dim: 1, gamma });
    ws.crossEntropyWithGrad(logits, labels, { dim: 1, labelSmoothing: 0.1, weight: make([classes], dtype) });
  }
  for (const classes of [5, 600, 1101]) {
    const [padded, labels] = [make([3, classes + 8], dtype).slice(1, 8), make([3], 'int32')];
    ws.crossEntropyWithGrad(padded, labels, { labelSmoothing: 0.1, weight: make([classes], dtype) });
    ws.crossEntropyWithGrad(padded, labels);
    ws.softmaxFocalLossWithGrad(padded, make([3, classes], 'float32', 1));
    ws.crossEntropyWithGrad(padded, labels, { out: padded });
    ws.sigmoidFocalLossWithGrad(padded, labels, { normalizer: make([3], 'float32') });
    ws.sigmoidFocalLoss(make([3, classes], dtype).fill(Infinity), labels);
  }
}

function softmaxTiles(dtype: ws.DType): void {
  for (const pixels of [18_001, 18_002])
    ws.crossEntropyWithGrad(make([2, 2, pixels], dtype), make([2, pixels], 'uint8'), { dim: 1 });
  for (const classes of [24, 45, 203, 5001, 20_008, 240_001]) {
    const logits = make([classes > 5000 ? 2 : 9, classes], dtype);
    for (const weight of [undefined, make([classes], 'float32')])
      ws.crossEntropyWithGrad(logits, make([logits.shape[0]], 'int32'), { labelSmoothing: 0.1, weight });
    ws.crossEntropyWithGrad(logits, logits);
    ws.softmaxFocalLossWithGrad(logits, logits);
  }
}

function pairs(dtype: ws.DType): void {
  for (const offset of [0, 1]) {
    const x = make([301, 7], dtype, offset);
    ws.sigmoidFocalLossWithGrad(x, x, { reduction: 'none', gradOutput: x, weight: make([7], dtype) });
    for (const target of [x, make([301, 7], 'float32')]) {
      ws.smoothL1Loss(x, target, { weight: make([301, 1], 'bool') });
      ws.sigmoidFocalLossWithGrad(x, target);
      ws.smoothL1Loss(x, target);
    }
    const boxes = make([2, 151, 4], dtype, offset);
    ws.smoothL1Loss(boxes, boxes, { weight: make([2, 151, 1], dtype), normalizer: make([2], 'float32') });
    ws.sigmoidFocalLossWithGrad(boxes, boxes, { normalizer: make([2], 'float32') });
    for (const labels of ['int8', 'uint8', 'int16', 'int32', 'int64'] as const)
      ws.countPositives(make([1031], labels, offset), 3);
    for (const gamma of [2, 1])
      ws.sigmoidFocalLossWithGrad(make([31, 21], dtype, offset), make([31], 'int8'), { gamma, reduction: 'none' });
  }
}

function sigmoidTiles(dtype: ws.DType): void {
  for (const pixels of [448, 1001]) {
    const [logits, labels] = [make([2, 5, pixels], dtype), make([2, pixels], 'int16').fill(1)];
    labels.slice(1, 5, 50).fill(-1);
    for (const gamma of [2, 1]) {
      ws.sigmoidFocalLoss(logits, labels, { dim: 1, gamma });
      ws.sigmoidFocalLossWithGrad(logits, labels, { dim: 1, gamma, weight: make([5], dtype) });
    }
    ws.sigmoidFocalLossWithGrad(logits, labels, { dim: 1, reduction: 'none', gradOutput: logits });
    ws.sigmoidFocalLoss(logits.fill(Infinity), labels, { dim: 1 });
    // Enough 16-bit logits for the table.
    if (dtype === 'float16') ws.sigmoidFocalLoss(make([2, 4700, pixels], dtype), labels, { dim: 1 });
  }
}

for (const dtype of FLOATS) {
  sigmoidTiles(dtype);
  focal(dtype);
  planesAndTargets(dtype);
  softmaxTiles(dtype);
  pairs(dtype);
}
