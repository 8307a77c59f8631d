import { native } from '../runtime/addon.js';
import { ANY_NUMBER, expectChoice, expectNumber, expectOptions } from '../runtime/arguments.js';
import { gpuPlace } from '../runtime/device.js';
import { invalid, show, unexpected } from '../runtime/errors.js';
import { strict } from '../runtime/strict.js';
import { fill } from './copy.js';
import { BYTES, type DType, DTYPES } from './dtype.js';
import { asComplex, expectAttached, type HostData, hostValues } from './host-data.js';
import { upload } from './host-transfer.js';
import { contiguousStrides, expectShape, type Shape, sizeOf } from './shape.js';
import { Storage } from './storage.js';
import { createTensor, Tensor, TENSOR_OPTIONS, type TensorOptions } from './tensor.js';
import { makeView, spanOf } from './view.js';

const SHAPED_OPTIONS = [...TENSOR_OPTIONS, 'shape'];

/** Converts values. A typed array sets the default dtype; plain numbers default to float32. complex64 takes re/im pairs. */
export const tensor = strict(function tensor(data: HostData, options?: TensorOptions & { shape?: Shape }): Tensor {
  const op = 'tensor';
  const chosen = expectOptions(op, options, SHAPED_OPTIONS);
  const given = hostValues(op, data, chosen.dtype);
  const values = chosen.dtype === 'complex64' ? asComplex(op, given) : given;
  const shape = chosen.shape === undefined ? values.shape : expectShape(op, 'shape', chosen.shape);
  if (sizeOf(shape) !== sizeOf(values.shape))
    throw unexpected(op, 'shape', `of ${sizeOf(values.shape)} elements, like data`, shape);
  return createTensor(op, shape, chosen, values.naturalDType, undefined, (view) => {
    upload(op, view, values.array, values.dtype);
  });
});

/** Takes raw little-endian bytes as they are. */
export const fromBytes = strict(function fromBytes(
  bytes: ArrayBufferView,
  options: TensorOptions & { dtype: DType; shape: Shape },
): Tensor {
  const op = 'fromBytes';
  if (!ArrayBuffer.isView(bytes)) throw unexpected(op, 'bytes', 'a typed array, Buffer or DataView', bytes);
  expectAttached(op, 'bytes', bytes);
  const chosen = expectOptions(op, options, SHAPED_OPTIONS);
  const dtype = expectChoice(op, 'dtype', chosen.dtype, DTYPES);
  const shape = expectShape(op, 'shape', chosen.shape);
  const needed = sizeOf(shape) * BYTES[dtype];
  if (bytes.byteLength !== needed)
    throw unexpected(op, 'the length of bytes', `${needed}, for ${dtype} ${show(shape)}`, bytes.byteLength);
  const array = bytes instanceof DataView ? new Uint8Array(bytes.buffer, bytes.byteOffset, needed) : bytes;
  return createTensor(op, shape, chosen, dtype, undefined, (view) => {
    upload(op, view, array, dtype);
  });
});

/** Views CUDA memory that another library owns, keeping `owner` alive. The caller vouches for its extent. */
export const fromPointer = strict(function fromPointer(
  pointer: bigint,
  options: { dtype: DType; shape: Shape; strides?: Shape; owner?: object },
): Tensor {
  const op = 'fromPointer';
  const chosen = expectOptions(op, options, ['dtype', 'shape', 'strides', 'owner']);
  const dtype = expectChoice(op, 'dtype', chosen.dtype, DTYPES);
  const shape = expectShape(op, 'shape', chosen.shape);
  const strides = chosen.strides ?? contiguousStrides(shape);
  if (!Array.isArray(strides) || strides.length !== shape.length)
    throw unexpected(op, 'strides', `${shape.length} integers`, strides);
  const steps = Array.from(strides, (stride) => expectShape(op, 'strides', [stride])[0]);
  const { owner = {} } = chosen;
  if (Object(owner) !== owner) throw unexpected(op, 'owner', 'an object', owner);
  if (typeof pointer !== 'bigint' || BigInt.asUintN(64, pointer) !== pointer || pointer % BigInt(BYTES[dtype]) !== 0n) {
    throw unexpected(op, 'pointer', `a bigint address that is a multiple of ${BYTES[dtype]}`, pointer);
  }
  const index = native.deviceOfPointer(pointer);
  if (index < 0) throw invalid(op, `expected pointer to address GPU memory, got 0x${pointer.toString(16)}`);
  const place = gpuPlace(op, index);
  const id = native.wrapPointer(index, pointer, spanOf(shape, steps) * BYTES[dtype], owner);
  return new Tensor(makeView(new Storage(id, place, true), 0, shape, steps, dtype, 0));
});

/** A tensor whose values are unspecified until they are written. */
export const empty = strict(function empty(shape: Shape, options?: TensorOptions): Tensor {
  return createTensor(
    'empty',
    expectShape('empty', 'shape', shape),
    expectOptions('empty', options, TENSOR_OPTIONS),
    'float32',
    undefined,
  );
});

function filled(op: string, shape: Shape, value: number, options: TensorOptions | undefined): Tensor {
  return createTensor(
    op,
    expectShape(op, 'shape', shape),
    expectOptions(op, options, TENSOR_OPTIONS),
    'float32',
    undefined,
    (view) => {
      fill(op, view, value);
    },
  );
}

/** A tensor of zeros, float32 unless told. */
export const zeros = strict(function zeros(shape: Shape, options?: TensorOptions): Tensor {
  return filled('zeros', shape, 0, options);
});

/** A tensor with `value` everywhere, float32 unless told. */
export const full = strict(function full(shape: Shape, value: number, options?: TensorOptions): Tensor {
  return filled('full', shape, expectNumber('full', 'value', value, ANY_NUMBER), options);
});
