import * as ws from 'warpstep';
import { FLOATS, make } from '../tensors.mjs';

for (const dtype of FLOATS) {
  // Several bands of NCHW.
  const planes = ws.parameter(make([1, 5, 67, 75], dtype, 1));
  for (const options of [{ size: 3, stride: 2, padding: 1 }, { size: 2 }])
    ws.gradients([planes], () => ws.sum(ws.maxPool2d(planes.value, options)));
  for (const channels of [3, 8]) {
    for (const image of [
      make([2, channels, 19, 18], dtype),
      make([2, 19, 18, channels], dtype).permute([0, 3, 1, 2]),
    ]) {
      const [x, weight, bias] = [image, make([5, channels, 3, 3], dtype), make([5], dtype)].map((value) =>
        ws.parameter(value),
      );
      for (const options of [{ size: 3, stride: 2, padding: 1 }, { size: 2 }, { size: 17 }])
        ws.gradients([x], () => ws.sum(ws.maxPool2d(x.value, options)));
      // Of small convolutions, only 16-bit ones launch kernels of warpstep's own.
      if (dtype !== 'bfloat16') continue;
      ws.gradients([x, weight, bias], () =>
        ws.sum(ws.conv2d(x.value, weight.value, { bias: bias.value, stride: 2, activation: 'relu' })),
      );
    }
  }
}

// Winograd's kernel, for the result and for x's gradient.
for (const image of [make([2, 17, 75, 77], 'float32'), make([2, 75, 77, 17], 'float32').permute([0, 3, 1, 2])]) {
  const [x, weight] = [ws.parameter(image), make([19, 17, 3, 3], 'float32')];
  ws.gradients([x], () => ws.sum(ws.conv2d(x.value, weight, { padding: 1 })));
}

// A stem that is large enough to be folded. Its weight takes no gradient: racecheck itself crashes in that kernel of
// cuDNN's when a filter leaves the kernel out, under PyTorch too.
const [pictures, stem] = [ws.parameter(make([2, 3, 61, 64], 'bfloat16')), make([16, 3, 7, 7], 'bfloat16')];
ws.gradients([pictures], () => ws.sum(ws.conv2d(pictures.value, stem, { stride: 2, padding: 3 })));
