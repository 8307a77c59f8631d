import type { OptionalSlot, Slot, StreamId } from '../binding.js';

/** With `samples` above 0, `normalizer` holds that many: one for each equal run of the rows or elements. */
export type OutputArguments = [
  reduced: boolean,
  samples: number,
  normalizer: Slot,
  loss: Slot,
  grad: OptionalSlot,
  gradScale: Slot,
  upstream: OptionalSlot,
];

/**
 * The logits are [rows / inner, classes, inner]. `caller` is the op that a bad label's error names. A gap is the
 * elements left unused after each row.
 */
type ShapeArguments = [
  stream: StreamId,
  caller: number,
  rows: number,
  classes: number,
  inner: number,
  logitGap: number,
  gradGap: number,
];
type LabelArguments = [
  labels: OptionalSlot,
  ignoreIndex: number | undefined,
  weightCount: number,
  weight: OptionalSlot,
];
type FocalSettings = [gamma: number, alpha: number | undefined];
/** There are either `targets` or labels. */
type SoftmaxArguments = [givenProbabilities: boolean, smoothing: number, logits: Slot, targets: OptionalSlot];

/** Element i has weight number ⌊i / weightRun⌋ mod weightCount. */
export type PairArguments = [
  stream: StreamId,
  size: number,
  x: Slot,
  target: Slot,
  weightRun: number,
  weightCount: number,
  weight: OptionalSlot,
  ...OutputArguments,
];

export interface LossCalls {
  sigmoidFocalLoss(
    ...problem: [...ShapeArguments, logits: Slot, ...LabelArguments, ...FocalSettings, ...OutputArguments]
  ): void;
  softmaxFocalLoss(
    ...problem: [...ShapeArguments, ...SoftmaxArguments, ...LabelArguments, ...FocalSettings, ...OutputArguments]
  ): void;
  softSigmoidFocalLoss(...problem: [...PairArguments, ...FocalSettings]): void;
  smoothL1Loss(...problem: [...PairArguments, beta: number]): void;
  /** Sums the weights of the labels in [0, classes). */
  countLabels(
    stream: StreamId,
    rows: number,
    labels: Slot,
    classes: number,
    ignoreIndex: number | undefined,
    weightCount: number,
    weight: OptionalSlot,
    out: Slot,
  ): void;
}
