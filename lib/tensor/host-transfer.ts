// Moves values between JavaScript and views.
import { constants } from 'node:buffer';
import { native } from '../runtime/addon.js';
import { expectChoice } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_FREEZE, WOULD_WAIT } from '../runtime/capture.js';
import { invalid, show } from '../runtime/errors.js';
import { streamFor } from '../runtime/stream.js';
import { copy, withPlain, withTemporary } from './copy.js';
import { BYTES, type DType } from './dtype.js';
import type { HostArray, HostValues } from './host-data.js';
import { asReals } from './reshaping.js';
import { sameShape, sizeOf } from './shape.js';
import { isPlain, slot, type View } from './view.js';

/** `array` holds the destination's elements in row-major order, as `dtype`. */
export function upload(op: string, destination: View, array: ArrayBufferView, dtype: DType): void {
  refuseInCapture(op, WOULD_FREEZE);
  const { place } = destination.storage;
  if (destination.dtype === dtype && isPlain(destination)) {
    native.upload(streamFor(op, place), destination.size, slot(destination), array);
    return;
  }
  withTemporary(op, place, destination.shape, dtype, (staged) => {
    upload(op, staged, array, dtype);
    copy(op, destination, staged);
  });
}

/** The values must be a flat list of the right length, or have the destination's shape. */
export function write(op: string, destination: View, { array, dtype, shape }: HostValues): void {
  if (shape.length > 1 ? !sameShape(shape, destination.shape) : sizeOf(shape) !== destination.size) {
    throw invalid(
      op,
      `expected data to have shape ${show(destination.shape)} or length ${destination.size}, got shape ${show(shape)}`,
    );
  }
  upload(op, destination, array, dtype);
}

const ARRAYS = {
  float64: Float64Array,
  float32: Float32Array,
  int64: BigInt64Array,
  int32: Int32Array,
  int16: Int16Array,
  int8: Int8Array,
  uint64: BigUint64Array,
  uint32: Uint32Array,
  uint16: Uint16Array,
  uint8: Uint8Array,
};
export type ReadAs = keyof typeof ARRAYS;
export type ArrayOf<As extends ReadAs> = InstanceType<(typeof ARRAYS)[As]>;
const READ_AS = Object.keys(ARRAYS) as ReadAs[];

function readDType(op: string, view: View, requested: unknown): ReadAs {
  const natural = view.dtype in ARRAYS ? (view.dtype as ReadAs) : view.dtype === 'bool' ? 'uint8' : 'float32';
  return expectChoice(op, 'as', requested, READ_AS, natural);
}

function expectReadable(op: string, length: number): void {
  refuseInCapture(op, WOULD_WAIT);
  if (length > constants.MAX_LENGTH) {
    throw invalid(
      op,
      `a typed array holds at most ${constants.MAX_LENGTH} values, got ${length}; read slices of the tensor`,
    );
  }
}

function download<T>(
  op: string,
  view: View,
  dtype: DType,
  fetch: (...source: Parameters<typeof native.download>) => T,
): T {
  if (view.dtype === 'complex64' && dtype !== 'complex64') {
    return withPlain(op, view, view.dtype, (plain) => download(op, asReals(plain), dtype, fetch));
  }
  expectReadable(op, view.size);
  return withPlain(op, view, dtype, (plain) => fetch(streamFor(op, plain.storage.place), plain.size, slot(plain)));
}

export function read(op: string, view: View, as: unknown): Promise<HostArray> {
  const dtype = readDType(op, view, as);
  return download(op, view, dtype, native.download).then((bytes) => new ARRAYS[dtype](bytes));
}

export function readSync(op: string, view: View, as: unknown): HostArray {
  const dtype = readDType(op, view, as);
  return new ARRAYS[dtype](download(op, view, dtype, native.downloadSync));
}

/** Like `readSync`, but it takes no late error. */
export function peekSync(op: string, view: View): HostArray {
  const dtype = readDType(op, view, undefined);
  return new ARRAYS[dtype](download(op, view, dtype, native.peekSync));
}

export function readBytes(op: string, view: View): Promise<Uint8Array> {
  expectReadable(op, view.size * BYTES[view.dtype]);
  return download(op, view, view.dtype, native.download).then((bytes) => new Uint8Array(bytes));
}
