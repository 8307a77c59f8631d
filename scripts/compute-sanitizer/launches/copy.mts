import type { DType } from 'warpstep';
import { DTYPES, make } from '../tensors.mjs';

function copies(from: DType, to: DType): void {
  make([4096], to).copyFrom(make([4096], from));
  make([1031], to, 1).copyFrom(make([1031], from, 3));
  make([5, 64], to)
    .slice(1, 0, 32)
    .copyFrom(make([5, 32], from));
  make([99], to)
    .slice(0, 0, 99, 2)
    .fill(0)
    .copyFrom(make([50], from));
  for (const [rows, columns] of [
    [80, 96],
    [67, 45],
    [262, 48],
    [48, 1032],
    [45, 67],
    [515, 67],
    [256, 3],
    [256, 4],
    [301, 5],
    [5, 301],
  ]) {
    make([columns, rows], to).copyFrom(make([rows, columns], from).transpose());
  }
}

for (const from of DTYPES) for (const to of DTYPES) copies(from, to);
for (const stored of ['float8_e4m3', 'uint16', 'uint32', 'uint64'] as const) {
  for (const float of ['float32', 'float16', 'bfloat16'] as const) copies(stored, float);
  copies('float32', stored);
}
