import * as ws from 'warpstep';
import { device, FLOATS, make } from '../tensors.mjs';

using generator = new ws.RandomGenerator(1, { device });
for (const dtype of FLOATS) {
  for (const size of [0, 13, 8200]) {
    ws.rand([size], { generator, dtype });
    ws.randn([size], { generator, dtype });
    ws.randn([size], { seed: 1, dtype, device });
    for (const offset of [0, 1]) ws.dropout(make([size], dtype, offset), { p: 0.5, generator });
  }
}
