import type { OptionalSlot, Slot, StreamId } from '../binding.js';

export type FocalArguments = [
  stream: StreamId,
  rows: number,
  classes: number,
  logits: Slot,
  labels: Slot,
  weightCount: number,
  weight: OptionalSlot,
  gamma: number,
  alpha: number,
  reduced: boolean,
  normalizer: Slot,
  loss: Slot,
  grad: OptionalSlot,
  gradScale: Slot,
  upstream: OptionalSlot,
];
export interface LossCalls {
  sigmoidFocalLoss(...problem: FocalArguments): void;
  softmaxFocalLoss(...problem: [...FocalArguments, givenProbabilities: boolean]): void;
  countPositives(stream: StreamId, count: number, classes: number, labels: Slot, out: Slot): void;
}
