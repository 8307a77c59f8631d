// Convolution and max pooling in plain float64. Arrays are row-major [N, C, H, W].

const pair = (value) => (Array.isArray(value) ? value : [value, value]);
const sizeOf = (shape) => shape.reduce((size, extent) => size * extent, 1);

function geometry(shape, size, { stride = 1, padding = 0, dilation = 1 }) {
  const [strides, paddings, dilations] = [stride, padding, dilation].map(pair);
  const extents = [0, 1].map(
    (dim) => Math.floor((shape[dim + 2] + 2 * paddings[dim] - dilations[dim] * (size[dim] - 1) - 1) / strides[dim]) + 1,
  );
  /** For each output pixel, the [input pixel, tap] pairs of its window that lie inside the image. */
  const windows = Array.from({ length: extents[0] * extents[1] }, (_, pixel) => {
    const taps = [];
    for (let tap = 0; tap < size[0] * size[1]; tap++) {
      const row = Math.floor(pixel / extents[1]) * strides[0] - paddings[0] + Math.floor(tap / size[1]) * dilations[0];
      const column = (pixel % extents[1]) * strides[1] - paddings[1] + (tap % size[1]) * dilations[1];
      if (row >= 0 && row < shape[2] && column >= 0 && column < shape[3]) taps.push([row * shape[3] + column, tap]);
    }
    return taps;
  });
  return { extents, windows };
}

export function convolutionShape(shape, weightShape, options) {
  return [shape[0], weightShape[0], ...geometry(shape, weightShape.slice(2), options).extents];
}

/** Calls visit(x's index, the weight's, y's) for every product. */
function forEachProduct(shape, weightShape, options, visit) {
  const { windows } = geometry(shape, weightShape.slice(2), options);
  const [outputs, inputs, rows, columns] = weightShape;
  const outputsPerGroup = outputs / (options.groups ?? 1);
  for (let plane = 0; plane < shape[0] * outputs; plane++) {
    const [image, output] = [Math.floor(plane / outputs), plane % outputs];
    for (let input = 0; input < inputs; input++) {
      const xStart = (image * shape[1] + Math.floor(output / outputsPerGroup) * inputs + input) * shape[2] * shape[3];
      const weightStart = (output * inputs + input) * rows * columns;
      windows.forEach((taps, pixel) => {
        for (const tap of taps) visit(xStart + tap[0], weightStart + tap[1], plane * windows.length + pixel);
      });
    }
  }
}

/** Before any activation. */
export function conv2d(x, shape, weight, weightShape, options) {
  const [batch, outputs, rows, columns] = convolutionShape(shape, weightShape, options);
  const y = Float64Array.from(
    { length: batch * outputs * rows * columns },
    (_, i) => options.bias?.[Math.floor(i / (rows * columns)) % outputs] ?? 0,
  );
  forEachProduct(shape, weightShape, options, (i, j, k) => (y[k] += x[i] * weight[j]));
  return y;
}

export function conv2dGradients(dy, x, shape, weight, weightShape, options) {
  const grads = {
    x: new Float64Array(x.length),
    weight: new Float64Array(weight.length),
    bias: new Float64Array(weightShape[0]),
  };
  forEachProduct(shape, weightShape, options, (i, j, k) => {
    grads.x[i] += dy[k] * weight[j];
    grads.weight[j] += dy[k] * x[i];
  });
  const pixels = sizeOf(convolutionShape(shape, weightShape, options).slice(2));
  dy.forEach((value, k) => (grads.bias[Math.floor(k / pixels) % weightShape[0]] += value));
  return grads;
}

/** The result's shape, and for each of its elements the index in x of its winner. */
export function maxPoolWinners(x, shape, { size, stride = size, padding }) {
  const { extents, windows } = geometry(shape, pair(size), { stride, padding });
  const winners = Array.from({ length: shape[0] * shape[1] }, (_, plane) =>
    windows.map((taps) =>
      taps
        .map(([pixel]) => plane * shape[2] * shape[3] + pixel)
        .reduce((best, index) => (x[index] > x[best] || Number.isNaN(x[index]) ? index : best)),
    ),
  );
  return { shape: [shape[0], shape[1], ...extents], winners: winners.flat() };
}
