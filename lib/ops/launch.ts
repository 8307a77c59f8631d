// Gives kernels the dense, separate arrays that they expect, staging any awkward view through a copy.
import type { StreamId } from '../../binding.js';
import type { Place } from '../runtime/device.js';
import { Resources } from '../runtime/owned.js';
import { streamFor } from '../runtime/stream.js';
import { copy } from '../tensor/copy.js';
import type { DType } from '../tensor/dtype.js';
import { coincide, overlaps } from '../tensor/overlap.js';
import type { Shape } from '../tensor/shape.js';
import { Tensor } from '../tensor/tensor.js';
import { allocateView, isLaidOut, isPlain, type View } from '../tensor/view.js';

interface OutputOptions {
  /** The layout that the kernel writes; row-major unless given. */
  strides?: Shape;
  /** The dtype that the kernel writes, if not the view's. */
  dtype?: DType;
  /** The kernel reads it too, or may leave it as it is. */
  preserve?: boolean;
  /** An input that it may coincide with. */
  inPlaceOf?: View;
}

/** Declare inputs before outputs, so that an output that would overwrite one is staged. */
export class Launch extends Resources {
  readonly stream: StreamId;
  readonly #inputs: View[] = [];
  #staged: [destination: View, temporary: View][] | undefined;

  constructor(
    readonly op: string,
    readonly place: Place,
  ) {
    super();
    this.stream = streamFor(op, place);
  }

  /** Memory that lasts until the launch ends, or as long as a tensor that shares it. */
  allocate(shape: Shape, dtype: DType, strides?: Shape): View {
    const view = allocateView(this.op, this.place, shape, dtype, strides);
    this.add(view.storage);
    return view;
  }

  copyOf(view: View, strides?: Shape, dtype = view.dtype): View {
    const temporary = this.allocate(view.shape, dtype, strides);
    copy(this.op, temporary, view);
    return temporary;
  }

  /** The view itself if it is laid out by `strides` (row-major unless given), or else a copy that is. */
  input<T extends View | number | undefined>(view: T, strides?: Shape): T {
    if (typeof view !== 'object') return view;
    if (!(strides ? isLaidOut(view, strides) : isPlain(view))) return this.copyOf(view, strides) as T;
    this.#inputs.push(view);
    return view;
  }

  /** The view itself if the kernel can write it, or else a temporary that is copied to it afterwards. */
  output<T extends View | undefined>(view: T, { strides, dtype, preserve, inPlaceOf }: OutputOptions = {}): T {
    if (!view) return view;
    const fits = (strides ? isLaidOut(view, strides) : isPlain(view)) && (dtype ?? view.dtype) === view.dtype;
    if (fits && this.#inputs.every((input) => !overlaps(view, input) || (input === inPlaceOf && coincide(view, input))))
      return view;
    const temporary = preserve
      ? this.copyOf(view, strides, dtype)
      : this.allocate(view.shape, dtype ?? view.dtype, strides);
    (this.#staged ??= []).push([view, temporary]);
    return temporary as T;
  }

  /** Copies staged outputs to where they belong. */
  finish(): void {
    if (!this.#staged) return;
    for (const [destination, temporary] of this.#staged.splice(0)) copy(this.op, destination, temporary);
  }
}

/** What an op returns: the caller's `out` if there was one, or else a new tensor over the result. */
export function resultOf(out: Tensor | undefined, result: View): Tensor {
  return out ?? Tensor.sharing(result);
}
