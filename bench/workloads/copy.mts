// Casts, changes of layout and uploads, each into a contiguous tensor that already exists.
import * as ws from 'warpstep';
import { expectValues, readElements, sampleIndices } from './check.mjs';
import { allocate, random, sizeOf } from './data.mjs';
import { bytesPerElement, castValue } from './reference.mjs';
import type { Workload } from './index.mjs';

/** `shape` is the source's, before `permute`. `tiny` marks a copy that measures the cost of a call, and has no floor. */
export interface CopySpec {
  op: 'copy';
  shape: number[];
  permute?: number[];
  from: ws.DType;
  to: ws.DType;
  tiny?: boolean;
  inputOffset?: number;
  outputOffset?: number;
}
export interface UploadSpec {
  op: 'upload';
  shape: number[];
  pinned: boolean;
}

const SAMPLES = 2048;

/** Where the element that comes `index`-th in row-major order lies in a view's memory. */
const addressIn =
  ({ shape, strides }: ws.Tensor): ((index: number) => number) =>
  (index) =>
    shape.reduce(
      (sum, extent, dim) => sum + (Math.floor(index / sizeOf(shape.slice(dim + 1))) % extent) * strides[dim],
      0,
    );

export function copy({ shape, permute, from, to, tiny = false, inputOffset, outputOffset }: CopySpec): Workload {
  const source = random(shape, { dtype: from, seed: 1, std: 100, offset: inputOffset });
  const view = permute ? source.permute(permute) : source;
  const destination = allocate(view.shape, to, outputOffset).fill(NaN);
  const run = () => void destination.copyFrom(view);

  async function check() {
    run();
    const at = sampleIndices(view.size, SAMPLES);
    const expected = (await readElements(source, at.map(addressIn(view)))).map((value) => castValue(value, to));
    expectValues('the copy', await readElements(destination, at), expected);
  }

  const bytes = tiny ? undefined : view.size * (bytesPerElement(from) + bytesPerElement(to));
  return { bytes, run, check, warmUpCalls: tiny ? 30_000 : 0, held: [source, view, destination] };
}

export function upload({ shape, pinned }: UploadSpec): Workload {
  const destination = ws.randn(shape, { seed: 1 });
  const values = destination.readSync('float32');
  const staged = pinned ? ws.tensor(values, { shape, pinned }) : undefined;
  const run = staged ? () => void destination.copyFrom(staged) : () => void destination.write(values);

  async function check() {
    destination.fill(NaN);
    run();
    const at = sampleIndices(values.length, SAMPLES);
    const expected = at.map((i) => values[i]);
    expectValues('the upload', await readElements(destination, at), expected);
  }

  return { run, check, capturable: false, held: staged ? [destination, staged] : [destination] };
}
