import type { AdamTableId, ListId, OptionalSlot, Slot, StreamId } from '../binding.js';

export interface OptimizerCalls {
  // Lists of tensors. In `rows` a tensor is three numbers: buffer (0 if left out), offset and dtype.
  /** A row is: size, tensor, partner, offset in the flat array. */
  createList(stream: StreamId, rows: Float64Array): ListId;
  /** Copies between each tensor and its place in `flat`, or without that its partner. */
  copyList(stream: StreamId, list: ListId, flat: OptionalSlot, intoTensors: boolean, skipIf: OptionalSlot): void;
  zeroList(stream: StreamId, list: ListId): void;
  checkFinite(stream: StreamId, list: ListId, stride: number, flag: Slot, clear: boolean): void;

  // Adam. The records are laid out in native/math/adam_control.h.
  /** A row is: size, value, grad, m, v, master, copy, parameter group. */
  createAdamTable(stream: StreamId, rows: Float64Array): AdamTableId;
  adamMeasure(stream: StreamId, table: AdamTableId, lossScale: Slot, sumOfSquares: Slot): void;
  adamOptimizerStep(
    stream: StreamId,
    table: AdamTableId,
    variant: number,
    biasCorrection: boolean,
    groupCount: number,
    groups: Slot,
    counters: Slot,
    lossScale: Slot,
    maxGradNorm: number,
    growthInterval: number,
    skipNonFinite: boolean,
    publishesE5M2: boolean,
    flags: Slot,
    abandonIf: OptionalSlot,
    sumOfSquares: OptionalSlot,
  ): void;
  adamSingleStep(
    stream: StreamId,
    table: AdamTableId,
    action: number,
    variant: number,
    biasCorrection: boolean,
    beta1: number,
    beta2: number,
    eps: number,
    weightDecay: number,
    lr: Slot,
    step: Slot,
    gradScale: Slot,
    flag: OptionalSlot,
  ): void;
}
