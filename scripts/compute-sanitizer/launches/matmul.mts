import { createRequire } from 'node:module';
import { mock } from 'node:test';
import * as ws from 'warpstep';
import { make } from '../tensors.mjs';

// The kernel for small products: whole and ragged packs, K along either dim of each factor, few tiles and many.
for (const dtype of ['float16', 'bfloat16'] as const) {
  for (const [m, k, n, offset] of [
    [40, 296, 24, 0],
    [37, 301, 5, 1],
    [552, 72, 520, 0],
    [547, 71, 517, 1],
  ]) {
    ws.matmul(make([m, k], dtype, offset), make([k, n], dtype, offset), { bias: make([n], dtype) });
    const [a, b] = [make([2, k, m], dtype, offset).transpose(), make([2, n, k], dtype, offset).transpose()];
    ws.matmul(a, b, { out: make([2, m, n], 'float32'), accumulate: true });
  }
}

// Padding. The product after it is left out, since racecheck cannot run cuBLAS's kernels for Hopper.
const { native } = createRequire(import.meta.url)('../../../dist/runtime/addon.js') as { native: { matmul(): void } };
const skipped = mock.method(native, 'matmul', () => undefined);
ws.matmul(make([801, 803], 'float16', 1).transpose(), make([801, 805], 'float16', 1), { bias: make([805], 'float16') });
skipped.mock.restore();
