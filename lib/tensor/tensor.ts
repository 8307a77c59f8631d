import { inspect } from 'node:util';
import { ANY_NUMBER, expectBoolean, expectChoice, expectNumber, expectOptions } from '../runtime/arguments.js';
import { Capture } from '../runtime/capture.js';
import { CPU, type Device, type Place, placeOf } from '../runtime/device.js';
import { disposed, invalid, messageOf, show, unexpected } from '../runtime/errors.js';
import { track } from '../runtime/scope.js';
import { strictClass } from '../runtime/strict.js';
import { copy, expectWritable, fill } from './copy.js';
import { BYTES, type DType, DTYPES } from './dtype.js';
import { asComplex, type HostArray, type HostData, hostValues } from './host-data.js';
import { type ArrayOf, read, type ReadAs, readBytes, readSync, write } from './host-transfer.js';
import { expectNestable, nest, type NestedValues } from './nested.js';
import { formatValues } from './printing.js';
import { detachedViews, recording, type ViewArguments } from './recording.js';
import { component, conjugate, expand, permute, reinterpret, reshape, slice, transpose } from './reshaping.js';
import { contiguousStrides, type Shape, sizeOf } from './shape.js';
import { Storage } from './storage.js';
import { addressOf, isPlain, type Layout, makeView, type View } from './view.js';

export interface TensorOptions {
  dtype?: DType;
  device?: Device;
  /** Page-locked, with device 'cpu': copies to and from a GPU then run at the speed of the bus. */
  pinned?: boolean;
}

export const TENSOR_OPTIONS = ['dtype', 'device', 'pinned'];

/** A number, or a one-element tensor that is read on the device when the op runs. */
export type Scalar = number | Tensor;

const serials = new WeakMap<object, number>();
let lastSerial = 0;

/** A strided view of memory on one device. Every op is queued on the device's current stream and returns at once. */
export class Tensor implements Disposable {
  /** @internal Counts disposals of watched tensors, so that an optimizer can tell in O(1) that it lost none. */
  static watchedDisposals = 0;

  // Dropped on disposal, or it would keep the collector from freeing memory that a forgotten view still holds.
  #view: View | undefined;
  #layout: Layout;
  readonly #place: Place;
  #watched = false;

  /** @internal Takes over one hold on the view's storage. */
  constructor(view: View) {
    if (!((view as View | undefined)?.storage instanceof Storage))
      throw invalid('Tensor', 'tensors are made by tensor(), zeros() and the like');
    this.#view = this.#layout = view;
    this.#place = view.storage.place;
    track(this);
  }

  /** @internal */
  static viewOf(op: string, name: string, tensor: unknown): View {
    if (typeof tensor !== 'object' || tensor === null || !(#view in tensor))
      throw unexpected(op, name, 'a Tensor', tensor);
    if (!tensor.#view) throw disposed(op, name);
    return tensor.#view;
  }

  /** @internal Another tensor over memory that is already held. */
  static sharing(view: View): Tensor {
    view.storage.hold();
    return new Tensor(view);
  }

  /** @internal */
  watchDisposal(): void {
    this.#watched = true;
  }

  #live(op: string): View {
    return Tensor.viewOf(op, 'the tensor', this);
  }

  #writable(op: string): View {
    const view = this.#live(op);
    expectWritable(op, 'the destination', view);
    return view;
  }

  /** The gateway of views. */
  #derive<Op extends keyof ViewArguments>(
    op: Op,
    make: (source: View, ...args: ViewArguments[Op]) => View,
    ...args: ViewArguments[Op]
  ): Tensor {
    const source = this.#live(op);
    const result = make(source, ...args);
    if (detachedViews.has(source)) detachedViews.add(result);
    else recording.active?.recordView(op, source, result, args);
    return Tensor.sharing(result);
  }

  get shape(): Shape {
    return Object.freeze(this.#layout.shape.slice());
  }

  /** In elements. */
  get strides(): Shape {
    return Object.freeze(this.#layout.strides.slice());
  }

  /** The number of elements. */
  get size(): number {
    return this.#layout.size;
  }

  get dtype(): DType {
    return this.#layout.dtype;
  }

  get device(): Device {
    return this.#place.name;
  }

  /** Whether its values lie in row-major order with no gaps. */
  get isContiguous(): boolean {
    return isPlain(this.#layout);
  }

  get isDisposed(): boolean {
    return !this.#view;
  }

  /** The address of the first element, valid for work queued on the current stream until the tensor is disposed. */
  get pointer(): bigint {
    const view = this.#live('pointer');
    view.storage.noteUnannouncedWrites();
    return addressOf('pointer', view);
  }

  /** A view with another shape. Throws where it would need a copy. One extent may be -1. */
  reshape(shape: Shape): Tensor {
    return this.#derive('reshape', reshape, shape);
  }

  /** A view with the dims in the given order. */
  permute(dims: readonly number[]): Tensor {
    return this.#derive('permute', permute, dims);
  }

  /** A view with two dims swapped: the last two unless told. */
  transpose(dim0?: number, dim1?: number): Tensor {
    return this.#derive('transpose', transpose, dim0, dim1);
  }

  /** A view of a range along `dim`. As in `Array.slice`, negative indices count from the end and others are clamped. */
  slice(dim: number, start: number, end?: number, step?: number): Tensor {
    return this.#derive('slice', slice, dim, start, end, step);
  }

  /** A view that repeats dims of extent 1 and may add leading ones. -1 keeps an extent. */
  expand(shape: Shape): Tensor {
    return this.#derive('expand', expand, shape);
  }

  /** The same bits as another dtype of the same width. */
  view(dtype: DType): Tensor {
    return this.#derive('view', reinterpret, dtype);
  }

  /** A lazily conjugated view; reads and writes honour it. */
  conj(): Tensor {
    return this.#derive('conj', conjugate);
  }

  /** A view of the real parts. */
  real(): Tensor {
    return this.#derive('real', (view) => component(view, 'real'));
  }

  /** A view of the imaginary parts. */
  imag(): Tensor {
    return this.#derive('imag', (view) => component(view, 'imag'));
  }

  /** Any strides, dtypes and devices; `source` broadcasts, and may overlap this tensor. */
  copyFrom(source: Tensor): this {
    const op = 'copyFrom';
    this.#live(op);
    const from = Tensor.viewOf(op, 'source', source);
    recording.active?.expectConstant(op, 'source', from);
    copy(op, this.#writable(op), from);
    return this;
  }

  fill(value: number): this {
    fill('fill', this.#writable('fill'), expectNumber('fill', 'value', value, ANY_NUMBER));
    return this;
  }

  /** Converts values into this tensor. `data` may be reused as soon as the call returns. */
  write(data: HostData): this {
    const view = this.#writable('write');
    const values = hostValues('write', data, view.dtype);
    write('write', view, view.dtype === 'complex64' ? asComplex('write', values) : values);
    return this;
  }

  /** Always a new contiguous tensor. */
  to(options?: TensorOptions): Tensor {
    const source = this.#live('to');
    const chosen = expectOptions('to', options, TENSOR_OPTIONS);
    return createTensor('to', source.shape, chosen, source.dtype, source.storage.place, (view) => {
      copy('to', view, source);
      recording.active?.recordCopy('to', source, view);
    });
  }

  /** The values in row-major order, as they are at this point of the stream. The event loop stays free. */
  read<As extends ReadAs>(as: As): Promise<ArrayOf<As>>;
  read(as?: ReadAs): Promise<HostArray>;
  read(as?: ReadAs): Promise<HostArray> {
    return read('read', this.#live('read'), as);
  }

  /** Like `read`, but blocks until the device gets there. */
  readSync<As extends ReadAs>(as: As): ArrayOf<As>;
  readSync(as?: ReadAs): HostArray;
  readSync(as?: ReadAs): HostArray {
    return readSync('readSync', this.#live('readSync'), as);
  }

  /** The values as nested arrays, or as one value if there are no dims. */
  toArray(): Promise<NestedValues> {
    const view = this.#live('toArray');
    expectNestable('toArray', view.shape);
    return read('toArray', view, undefined).then((values) => nest(values, view.dtype, view.shape));
  }

  /** The value of a one-element tensor. */
  item(): Promise<number> {
    const view = this.#live('item');
    if (view.size !== 1 || view.dtype === 'complex64') throw unexpected('item', 'the tensor', 'one real element', this);
    return read('item', view, view.dtype === 'bool' ? 'int32' : undefined).then(([value]) => Number(value));
  }

  /** The elements' little-endian bytes in row-major order. */
  bytes(): Promise<Uint8Array> {
    return readBytes('bytes', this.#live('bytes'));
  }

  /** Frees the memory once no other view, queued work or graph needs it. Disposing twice does nothing. */
  dispose(): void {
    if (!this.#view) return;
    const { storage, shape, strides, size, dtype, flags } = this.#view;
    this.#view = undefined;
    if (this.#watched) Tensor.watchedDisposals++;
    storage.dispose();
    if (!storage.released) this.#layout = { shape, strides, size, dtype, flags };
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  /** @internal */
  [inspect.custom](depth: number | null): string {
    if (!(#view in this)) return 'an object that only looks like a Tensor';
    const view = this.#view;
    const summary = `Tensor(${this.dtype} ${show(this.#layout.shape)} on ${this.device}${view ? '' : ', disposed'})`;
    // Error messages ask for depth 0, and a capture runs nothing that could be waited for.
    if (!view || Capture.active || (depth !== null && depth <= 0)) return summary;
    try {
      return `${summary} ${formatValues(view)}`;
    } catch (error) {
      return `${summary} <${messageOf(error)}>`;
    }
  }

  /**
   * @internal Deep comparisons see no private field, and would find any two tensors equal. They do compare this tag, so
   * a tensor equals only itself.
   */
  get [Symbol.toStringTag](): string {
    if (!serials.has(this)) serials.set(this, ++lastSerial);
    return `Tensor ${String(serials.get(this))}`;
  }
}

strictClass(Tensor, { internal: ['viewOf', 'sharing', 'watchDisposal'] });

/** @internal A new contiguous tensor, filled by `initialize`. Nothing is left behind if that throws. */
export function createTensor(
  op: string,
  shape: Shape,
  options: TensorOptions,
  defaultDType: DType,
  defaultPlace: Place | undefined,
  initialize?: (view: View) => void,
): Tensor {
  const dtype = expectChoice(op, 'dtype', options.dtype, DTYPES, defaultDType);
  const pinned = expectBoolean(op, 'pinned', options.pinned, false);
  const place = (options.device === undefined && (pinned ? CPU : defaultPlace)) || placeOf(op, options.device);
  if (pinned && place !== CPU) throw unexpected(op, 'the device of a pinned tensor', "'cpu'", options.device);
  const storage = Storage.allocate(op, place, sizeOf(shape) * BYTES[dtype], pinned, !initialize);
  const view = makeView(storage, 0, shape, contiguousStrides(shape), dtype, 0);
  try {
    initialize?.(view);
  } catch (error) {
    storage.dispose();
    throw error;
  }
  return new Tensor(view);
}
