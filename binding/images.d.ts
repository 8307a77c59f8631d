import type { OptionalSlot, Slot, StreamId } from '../binding.js';

/** A window that slides along one dim. */
export type WindowArguments = [input: number, size: number, stride: number, padding: number, dilation: number];

export interface ImageCalls {
  /** Loads cuDNN, or throws. It returns 0 in a build without CUDA. */
  cudnnVersion(): number;
  /**
   * `pass` says which of x, weight and y is written. It returns false, having queued nothing, if cuDNN cannot fuse the
   * bias and the ReLU.
   */
  convolve(
    ...all: [
      stream: StreamId,
      batch: number,
      inChannels: number,
      outChannels: number,
      groups: number,
      ...rows: WindowArguments,
      ...columns: WindowArguments,
      channelsLast: boolean,
      pass: number,
      x: Slot,
      weight: Slot,
      y: Slot,
      bias: OptionalSlot,
      relu: boolean,
    ]
  ): boolean;
  /** See Fold in native/core/ops/convolution.h. */
  fold(
    stream: StreamId,
    inverse: boolean,
    image: Slot,
    batch: number,
    height: number,
    width: number,
    block: number,
    channels: number,
    top: number,
    left: number,
    folded: Slot,
  ): void;
  maxPool(
    ...all: [
      stream: StreamId,
      outer: number,
      inner: number,
      ...rows: WindowArguments,
      ...columns: WindowArguments,
      backward: boolean,
      input: Slot,
      output: Slot,
      winners: OptionalSlot,
    ]
  ): void;
}
