import { native } from '../../runtime/addon.js';
import { expectNumber, expectOptions, FRACTION, integersIn } from '../../runtime/arguments.js';
import { FLOATS, INTEGERS, wideOf } from '../../tensor/dtype.js';
import { Tensor } from '../../tensor/tensor.js';
import { optionalSlot, slot } from '../../tensor/view.js';
import { defineOp, launch, NO_GRADIENT_NEEDED } from '../gateway.js';
import { expectBoxes, inputAs } from './corners.js';

export interface NmsOptions {
  /** A box is dropped if it overlaps a kept one of higher score by more than this. */
  iou: number;
  /** An integer for each box. Boxes of different labels don't suppress each other. */
  labels?: Tensor;
}

const OPTIONS = ['iou', 'labels'];
// The time grows with the square of the count.
const BOX_COUNT = integersIn(0, 2 ** 20);

/**
 * Non-maximum suppression of [count, 4] boxes, as x1 y1 x2 y2. Gives a bool for each box: whether it is kept. Of equal
 * scores the first goes first.
 */
export const nms = defineOp('nms', (operands, boxes: Tensor, scores: Tensor, options: NmsOptions): Tensor => {
  const { op } = operands;
  const corners = expectBoxes(operands, 'boxes', boxes, ['boxes']);
  const count = expectNumber(op, 'the number of boxes', corners.shape[0], BOX_COUNT);
  const ranking = operands.tensor('scores', scores, FLOATS, [count]);
  const chosen = expectOptions(op, options, OPTIONS);
  const iou = expectNumber(op, 'iou', chosen.iou, FRACTION);
  const labels = operands.optional('labels', chosen.labels, INTEGERS, [count]);
  return launch(
    operands,
    (call) => {
      const wide = inputAs(call, corners, wideOf(corners.dtype));
      const [keys, classes] = [call.input(ranking), call.input(labels)];
      const kept = call.allocate([count], 'bool');
      native.nms(call.stream, count, iou, slot(wide), slot(keys), optionalSlot(classes), slot(kept));
      return Tensor.sharing(kept);
    },
    NO_GRADIENT_NEEDED,
  );
});
