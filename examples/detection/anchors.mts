// RetinaNet's anchors, with torchvision's values and order: by level, row, column, aspect ratio and scale.

const STRIDES = [8, 16, 32, 64, 128];
const ASPECT_RATIOS = [0.5, 1, 2];
const SCALES = [1, 2 ** (1 / 3), 2 ** (2 / 3)];
const SIZE_IN_STRIDES = 4;

export const ANCHORS_PER_CELL = ASPECT_RATIOS.length * SCALES.length;

function roundHalfToEven(x: number): number {
  return x % 1 === 0.5 ? 2 * Math.round(x / 2) : Math.round(x);
}

/** Half the width and half the height of each of a cell's anchors. */
function halfSizesAt(stride: number): number[][] {
  return ASPECT_RATIOS.flatMap((ratio) =>
    SCALES.map((scale) => {
      const half = Math.floor(SIZE_IN_STRIDES * stride * scale) / 2;
      return [half / Math.sqrt(ratio), half * Math.sqrt(ratio)].map(roundHalfToEven);
    }),
  );
}

/** x1, y1, x2 and y2 of every anchor of an image. */
export function anchorsFor(height: number, width: number): Float32Array {
  const corners: number[] = [];
  for (const stride of STRIDES) {
    const halfSizes = halfSizesAt(stride);
    const [rows, columns] = [Math.ceil(height / stride), Math.ceil(width / stride)];
    for (let row = 0; row < rows; row++) {
      for (let column = 0; column < columns; column++) {
        const [x, y] = [column * Math.floor(width / columns), row * Math.floor(height / rows)];
        for (const [dx, dy] of halfSizes) corners.push(x - dx, y - dy, x + dx, y + dy);
      }
    }
  }
  return Float32Array.from(corners);
}
