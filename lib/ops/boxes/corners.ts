// Tensors of boxes, whose last dim holds x1, y1, x2 and y2.
import { unexpected } from '../../runtime/errors.js';
import { type DType, FLOATS } from '../../tensor/dtype.js';
import type { View } from '../../tensor/view.js';
import type { Launch } from '../launch.js';
import type { Operands } from '../operands.js';

/** `dims` names the dims before the last. */
export function expectBoxes(operands: Operands, name: string, value: unknown, dims: readonly string[]): View {
  const view = operands.tensor(name, value, FLOATS);
  if (view.shape.length !== dims.length + 1 || view.shape[dims.length] !== 4)
    throw unexpected(operands.op, `the shape of ${name}`, `[${dims.join(', ')}, 4]`, view.shape);
  return view;
}

export function inputAs(call: Launch, boxes: View, dtype: DType): View {
  return boxes.dtype === dtype ? call.input(boxes) : call.copyOf(boxes, undefined, dtype);
}
