// A folded stem has 16 channels, at which cuDNN runs far below the speed of its tensor cores. The same memory can be
// read as a quarter as many pixels with four times the channels. That takes a banded weight, and up to twice the
// arithmetic, which is still much faster.
import { sumInto } from '../../tensor/arithmetic.js';
import { copy, fill } from '../../tensor/copy.js';
import { restride, type View } from '../../tensor/view.js';
import type { Launch } from '../launch.js';
import { imageStrides } from './windows.js';

export const PIXELS_AS_ONE = 4;

/** How many wide pixels a window of so many columns reaches into. */
export function widenedColumns(columns: number): number {
  return Math.ceil((columns + PIXELS_AS_ONE - 1) / PIXELS_AS_ONE);
}

export function widenImage(image: View): View {
  const [batch, channels, height, width] = image.shape;
  const shape = [batch, channels * PIXELS_AS_ONE, height, width / PIXELS_AS_ONE];
  return restride(image, shape, imageStrides(shape, true));
}

/** Holds the weight once for each pixel of a wide one, each time a column further along. */
export class WideWeight {
  readonly view: View;
  readonly #band: View;

  constructor(
    private readonly call: Launch,
    private readonly weight: View,
  ) {
    const [outputs, channels, rows, columns] = weight.shape;
    const shape = [outputs * PIXELS_AS_ONE, channels * PIXELS_AS_ONE, rows, widenedColumns(columns)];
    this.view = call.allocate(shape, weight.dtype, imageStrides(shape, true));
    const [perOutput, , perRow] = this.view.strides;
    this.#band = restride(
      this.view,
      [PIXELS_AS_ONE, ...weight.shape],
      [outputs * perOutput + channels, perOutput, 1, perRow, channels],
    );
  }

  spread(): void {
    fill(this.call.op, this.view, 0);
    copy(this.call.op, this.#band, this.weight);
  }

  /** The weight's gradient is the sum of its copies'. */
  gather(): void {
    sumInto(this.call.op, this.weight, this.#band, false);
  }
}
