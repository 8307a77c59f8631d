import type { OptionalSlot, Slot, StreamId } from '../binding.js';

export type ChannelArguments = [stream: StreamId, outer: number, channels: number, inner: number];
/** A negative momentum averages cumulatively over `batches`. */
export type NormalizerArguments = [
  weight: OptionalSlot,
  bias: OptionalSlot,
  runningMean: OptionalSlot,
  runningVar: OptionalSlot,
  batches: OptionalSlot,
  eps: number,
  momentum: number,
  statistics: Slot,
];

/** The residual is added before the ReLU, which the mask records. */
type ResidualArguments = [residual?: Slot, mask?: Slot];
/** With `first`, dy is written: as `first` plus `second`, where the mask passes it. */
type MergeArguments = [first?: Slot, second?: Slot, mask?: Slot];

export interface BatchNormCalls {
  // Batch norm. The tables are laid out in native/math/batch_norm.h.
  batchNormForwardAlone(
    ...all: [...ChannelArguments, x: Slot, out: Slot, relu: boolean, ...NormalizerArguments, ...ResidualArguments]
  ): void;
  batchNormBackwardAlone(
    ...all: [
      ...ChannelArguments,
      dy: Slot,
      x: Slot,
      relu: boolean,
      statistics: Slot,
      corrections: Slot,
      dx: Slot,
      weightGrad: OptionalSlot,
      biasGrad: OptionalSlot,
      accumulate: boolean,
      ...MergeArguments,
    ]
  ): void;
  batchNormMoments(...all: [...ChannelArguments, x: Slot, moments: Slot]): void;
  batchNormAverage(...all: [...ChannelArguments, x: Slot, centre: OptionalSlot, out: Slot]): void;
  batchNormTrainTogether(
    ...all: [...ChannelArguments, ranks: number, gathered: Slot, abandonIf: Slot, ...NormalizerArguments]
  ): void;
  batchNormEvaluate(...all: [...ChannelArguments, ...NormalizerArguments]): void;
  batchNormTrainOnGiven(
    ...all: [
      ...ChannelArguments,
      groupSize: number,
      mean: Slot,
      variance: Slot,
      deviation: Slot,
      ...NormalizerArguments,
    ]
  ): void;
  batchNormCorrectByGiven(
    ...all: [
      ...ChannelArguments,
      weight: OptionalSlot,
      weightGrad: Slot,
      biasGrad: Slot,
      deviation: Slot,
      statistics: Slot,
      corrections: Slot,
    ]
  ): void;
  batchNormOutput(
    ...all: [
      ...ChannelArguments,
      x: Slot,
      statistics: Slot,
      relu: boolean,
      out: Slot,
      batches: OptionalSlot,
      ...ResidualArguments,
      norm?: OptionalSlot,
    ]
  ): void;
  batchNormGradientSums(
    ...all: [
      ...ChannelArguments,
      dy: Slot,
      x: Slot,
      relu: boolean,
      weightGrad: OptionalSlot,
      biasGrad: OptionalSlot,
      accumulate: boolean,
      statistics?: Slot,
      corrections?: Slot,
      ...MergeArguments,
    ]
  ): void;
  batchNormInputGradient(
    ...all: [...ChannelArguments, dy: Slot, x: Slot, relu: boolean, statistics: Slot, corrections: Slot, dx: Slot]
  ): void;
}
