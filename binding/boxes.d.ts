import type { OptionalSlot, Slot, StreamId } from '../binding.js';

/** Both arrays are [outer, rows, columns, inner]. */
export type UpsampleArguments = [
  stream: StreamId,
  outer: number,
  inner: number,
  inputRows: number,
  outputRows: number,
  inputColumns: number,
  outputColumns: number,
  input: Slot,
  output: Slot,
];

export interface BoxCalls {
  /** `bestIous` is working memory with a zero for each box. */
  matchAnchors(
    stream: StreamId,
    anchorCount: number,
    images: number,
    boxesPerImage: number,
    classes: number,
    positiveIou: number,
    negativeIou: number,
    anchors: Slot,
    boxes: Slot,
    boxLabels: Slot,
    bestIous: Slot,
    labels: Slot,
    targets: Slot,
  ): void;
  nms(stream: StreamId, count: number, iou: number, boxes: Slot, scores: Slot, labels: OptionalSlot, kept: Slot): void;
  upsampleNearest(...problem: UpsampleArguments): void;
  /** Reads `output` and writes `input`, as their gradients. */
  upsampleNearestBackward(...all: [...problem: UpsampleArguments, accumulate: boolean]): void;
}
