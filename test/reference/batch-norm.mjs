// Batch norm in plain float64. Arrays are row-major of `shape`, [N, C, ...]. For several ranks, join their batches.

/** Each channel's number of elements. */
export const countPerChannel = (shape) => shape.reduce((count, extent, dim) => (dim === 1 ? count : count * extent), 1);

/** An array of `shape` that holds valueAt(index, channel). */
export function mapElements(shape, valueAt) {
  const [batch, channels] = shape;
  const result = new Float64Array(countPerChannel(shape) * channels);
  const plane = result.length / (batch * channels);
  for (let i = 0; i < result.length; i++) result[i] = valueAt(i, Math.floor(i / plane) % channels);
  return result;
}

/** Each channel's sum of termAt(index, channel). */
export function sumPerChannel(shape, termAt) {
  const sums = new Float64Array(shape[1]);
  mapElements(shape, (i, channel) => (sums[channel] += termAt(i, channel)));
  return sums;
}

/** Each channel's mean of termAt(index, channel). */
export function meanPerChannel(shape, termAt) {
  const count = countPerChannel(shape);
  return sumPerChannel(shape, termAt).map((sum) => sum / count);
}

// mmcv's five stages.

export function forwardMean(x, shape) {
  const rough = meanPerChannel(shape, (i) => x[i]);
  // A second pass takes out the first's rounding, which matters for data far from 0.
  return meanPerChannel(shape, (i, c) => x[i] - rough[c]).map((rest, c) => rough[c] + rest);
}

export function forwardVar(x, shape, mean) {
  return meanPerChannel(shape, (i, c) => (x[i] - mean[c]) ** 2);
}

/** Also returns the new running statistics, if given the old. */
export function forwardOutput(x, shape, options) {
  const { mean, variance, weight, bias, eps = 1e-5, momentum = 0.1, groupSize = 1 } = options;
  const total = countPerChannel(shape) * groupSize;
  const std = Float64Array.from(variance, (value) => Math.sqrt(value + eps));
  const norm = mapElements(shape, (i, c) => (x[i] - mean[c]) / std[c]);
  const blend = (running, latest, factor) =>
    running && Float64Array.from(running, (old, c) => (1 - momentum) * old + momentum * latest[c] * factor);
  return {
    std,
    norm,
    output: mapElements(shape, (i, c) => norm[i] * (weight?.[c] ?? 1) + (bias?.[c] ?? 0)),
    runningMean: blend(options.runningMean, mean, 1),
    runningVar: blend(options.runningVar, variance, total > 1 ? total / (total - 1) : 1),
  };
}

export function backwardParam(dy, shape, norm) {
  return { weightGrad: sumPerChannel(shape, (i) => dy[i] * norm[i]), biasGrad: sumPerChannel(shape, (i) => dy[i]) };
}

export function backwardData(dy, shape, { weight, weightGrad, biasGrad, norm, std }) {
  const count = countPerChannel(shape);
  return mapElements(
    shape,
    (i, c) => ((weight?.[c] ?? 1) * (dy[i] - (weightGrad[c] * norm[i] + biasGrad[c]) / count)) / std[c],
  );
}

/**
 * The layer's forward. Options: weight, bias, runningMean, runningVar, eps, momentum, activation and training.
 * Returns { output, mean, variance, std, norm, runningMean, runningVar }.
 */
export function batchNormForward(x, shape, options = {}) {
  const { training = true, activation, runningMean, runningVar } = options;
  const count = countPerChannel(shape);
  const mean = training ? forwardMean(x, shape) : runningMean;
  const variance = training ? forwardVar(x, shape, mean) : runningVar;
  const result = { ...forwardOutput(x, shape, { ...options, mean, variance }), mean, variance };
  if (!training || count < 1) result.runningMean = runningMean;
  if (!training || count < 2) result.runningVar = runningVar;
  if (activation === 'relu') result.output = result.output.map((value) => Math.max(value, 0));
  return result;
}

/** The layer's backward, given forward's result and options. Returns { inputGrad, weightGrad, biasGrad }. */
export function batchNormBackward(gradOutput, shape, { output, norm, std }, options = {}) {
  const { training = true, activation, weight } = options;
  const dy = activation === 'relu' ? mapElements(shape, (i) => (output[i] > 0 ? gradOutput[i] : 0)) : gradOutput;
  const sums = backwardParam(dy, shape, norm);
  // Running statistics do not depend on the input, so nothing flows back through them.
  const none = new Float64Array(shape[1]);
  const through = training ? sums : { weightGrad: none, biasGrad: none };
  return { ...sums, inputGrad: backwardData(dy, shape, { ...through, weight, norm, std }) };
}
