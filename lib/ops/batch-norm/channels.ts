// How batch norm's kernels see a tensor of [N, C, ...].
import type { ChannelArguments } from '../../../binding/batch-norm.js';
import { expectNumber, integersIn } from '../../runtime/arguments.js';
import { BYTES, type DType, FLOATS, wideOf } from '../../tensor/dtype.js';
import type { Shape } from '../../tensor/shape.js';
import { denseStrides, type View } from '../../tensor/view.js';
import type { Launch } from '../launch.js';
import type { Operands } from '../operands.js';

export const CHANNELS = integersIn(1, 2 ** 31 - 1);

// The tables of native/math/batch_norm.h.
export const STATISTICS_ROWS = 5;
export const CORRECTION_ROWS = 2;
export const MOMENT_ROWS = 3;

export class ChannelLayout {
  readonly channels: number;
  /** The dtype of statistics. */
  readonly wide: DType;
  /** Whatever the order of its dims in memory, a dense tensor is [outer, channels, inner]. Results keep that order. */
  readonly strides: Shape;
  readonly #outer: number;
  readonly #inner: number;

  constructor(readonly view: View) {
    this.channels = view.shape[1];
    this.wide = wideOf(view.dtype);
    this.strides = denseStrides(view);
    this.#inner = this.channels === 1 ? view.size : this.strides[1];
    this.#outer = view.size === 0 ? 0 : view.size / (this.channels * this.#inner);
  }

  static of(operands: Operands, name: string, tensor: unknown): ChannelLayout {
    const view = operands.tensor(name, tensor, FLOATS);
    operands.atLeastDims(name, view, 2, '[N, C, ...]');
    expectNumber(operands.op, `dim 1 of ${name}`, view.shape[1], CHANNELS);
    return new ChannelLayout(view);
  }

  /** A ReLU mask has a byte for each 16 of the tensor. */
  get maskBytes(): number {
    return Math.ceil((this.view.size * BYTES[this.view.dtype]) / 16);
  }

  /** How every batch norm function of the addon starts. */
  on(call: Launch): ChannelArguments {
    return [call.stream, this.#outer, this.channels, this.#inner];
  }

  table(call: Launch, rows: number): View {
    return call.allocate([rows, this.channels], this.wide);
  }
}
