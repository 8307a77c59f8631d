import type { AdamTableId, ListId, OptionalSlot, Slot, StreamId } from '../binding.js';

type AdamStateArguments = [groupCount: number, groups: Slot, lossScale: Slot, flags: Slot];

export interface OptimizerCalls {
  // Lists of tensors. In `rows` a tensor is three numbers: buffer (0 if left out), offset and dtype.
  /** A row is: size, tensor, partner, a float64 flag that keeps it from being copied, offset in the flat array. */
  createList(stream: StreamId, rows: Float64Array): ListId;
  /** Copies between each tensor and its place in `flat`, or without that its partner. */
  copyList(stream: StreamId, list: ListId, flat: OptionalSlot, intoTensors: boolean, skipIf: OptionalSlot): void;
  zeroList(stream: StreamId, list: ListId): void;
  checkFinite(stream: StreamId, list: ListId, stride: number, flag: Slot, clear: boolean): void;

  // Adam. The records are laid out in native/math/adam_records.h.
  /** A row is: size, value, grad, m, v, master, copy, parameter group, position in that group. */
  createAdamTable(stream: StreamId, rows: Float64Array): AdamTableId;
  adamMeasure(...args: [stream: StreamId, table: AdamTableId, ...state: AdamStateArguments, sumOfSquares: Slot]): void;
  adamOptimizerStep(
    ...args: [
      stream: StreamId,
      table: AdamTableId,
      ...state: AdamStateArguments,
      variant: number,
      biasCorrection: boolean,
      counters: Slot,
      maxGradNorm: number,
      growthInterval: number,
      skipNonFinite: boolean,
      publishesE5M2: boolean,
      abandonIf: OptionalSlot,
      sumOfSquares: OptionalSlot,
    ]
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
