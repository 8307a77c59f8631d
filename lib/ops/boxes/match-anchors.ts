import { native } from '../../runtime/addon.js';
import { expectNumber, expectOptions, integersIn, type Range } from '../../runtime/arguments.js';
import { type OpResults, results } from '../../runtime/results.js';
import { fill } from '../../tensor/copy.js';
import { INTEGERS, wideOf } from '../../tensor/dtype.js';
import { expectWithinLimits } from '../../tensor/shape.js';
import { Tensor } from '../../tensor/tensor.js';
import { slot } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import { expectBoxes, inputAs } from './corners.js';

export interface MatchAnchorsOptions {
  /** The number of classes, which is also the label of background. */
  classes: number;
  /**
   * An anchor that overlaps a box at least this much takes its label.
   * @defaultValue 0.5
   */
  positiveIoU?: number;
  /**
   * An anchor that overlaps every box less than this is background. Between the two it is ignored.
   * @defaultValue 0.4, or `positiveIoU` if that is less
   */
  negativeIoU?: number;
}

export interface AnchorMatches extends OpResults {
  /** int32 [N, A], as sigmoidFocalLoss takes them: `classes` is background, and -1 is ignored. */
  labels: Tensor;
  /** [N, A, 4]: the shift of the centre in anchor sizes and the logs of the size ratios, or zeros if not positive. */
  targets: Tensor;
}

const OPTIONS = ['classes', 'positiveIoU', 'negativeIoU'];
const CLASSES = integersIn(1, 2 ** 30);

const thresholdUpTo = (highest: number, name = ''): Range => ({
  words: `a number above 0 and at most ${name}${highest}`,
  has: (x) => x > 0 && x <= highest,
});

/**
 * RetinaNet's assignment of boxes to anchors. Anchors are [A, 4] and boxes [N, G, 4], as x1 y1 x2 y2, and `labels` is
 * [N, G], padded with -1. Besides the anchors above the threshold, those that overlap a box most are positive.
 */
export const matchAnchors = defineOp(
  'matchAnchors',
  (operands, anchors: Tensor, boxes: Tensor, labels: Tensor, options: MatchAnchorsOptions): AnchorMatches => {
    const { op } = operands;
    const grid = expectBoxes(operands, 'anchors', anchors, ['anchors']);
    const truth = expectBoxes(operands, 'boxes', boxes, ['images', 'boxes']);
    const [[anchorCount], [images, boxesPerImage]] = [grid.shape, truth.shape];
    const truthLabels = operands.tensor('labels', labels, INTEGERS, [images, boxesPerImage]);
    const chosen = expectOptions(op, options, OPTIONS);
    const classes = expectNumber(op, 'classes', chosen.classes, CLASSES);
    const positive = expectNumber(op, 'positiveIoU', chosen.positiveIoU, thresholdUpTo(1), 0.5);
    const belowPositive = thresholdUpTo(positive, 'positiveIoU, ');
    const negative = expectNumber(op, 'negativeIoU', chosen.negativeIoU, belowPositive, Math.min(0.4, positive));
    const targetsShape = expectWithinLimits(op, 'the shape of targets', [images, anchorCount, 4]);
    const dtype = truth.dtype === 'float64' ? truth.dtype : wideOf(grid.dtype);

    return launch(operands, (call) => {
      const inputs = [inputAs(call, grid, dtype), inputAs(call, truth, dtype), call.input(truthLabels)];
      const bestIous = call.allocate(truthLabels.shape, dtype);
      const [matched, targets] = [call.allocate([images, anchorCount], 'int32'), call.allocate(targetsShape, dtype)];
      fill(op, bestIous, 0);
      native.matchAnchors(
        call.stream,
        anchorCount,
        images,
        boxesPerImage,
        classes,
        positive,
        negative,
        slot(inputs[0]),
        slot(inputs[1]),
        slot(inputs[2]),
        slot(bestIous),
        slot(matched),
        slot(targets),
      );
      return results({ labels: Tensor.sharing(matched), targets: Tensor.sharing(targets) });
    });
  },
);
