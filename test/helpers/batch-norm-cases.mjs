// Runs SyncBatchNorm or the five stages on random inputs, and compares them with the reference.
import fc from 'fast-check';
import * as ws from 'warpstep';
import * as reference from '../reference/batch-norm.mjs';
import { castValues, epsilon, FLOAT_DTYPES, smallestSubnormal } from '../reference/cast.mjs';
import { assertClose } from './assertions.mjs';
import { ALIGNED, assertFencesIntact, fenced, wideOf } from './kernels.mjs';
import { boundarySize } from './properties.mjs';
import { Random } from './random.mjs';

const { countPerChannel, mapElements, sumPerChannel } = reference;

/** Where x, dy and the results start, in elements. */
export const OFFSETS = [
  { x: ALIGNED, dy: ALIGNED, out: ALIGNED },
  { x: 1, dy: ALIGNED, out: ALIGNED },
  { x: ALIGNED, dy: 3, out: 1 },
  { x: 1, dy: 1, out: 1 },
];

/** Arbitraries for a sample of either check. */
export const BATCH_NORM_SAMPLE = {
  seed: fc.nat(),
  shape: fc.oneof(
    fc.tuple(boundarySize({ max: 129 }), boundarySize({ max: 65 })),
    fc.tuple(fc.integer({ min: 1, max: 3 }), fc.integer({ min: 1, max: 5 }), boundarySize({ max: 1025 })),
    fc.array(fc.integer({ min: 1, max: 6 }), { minLength: 4, maxLength: 5 }),
  ),
  channelsLast: fc.boolean(),
  dtype: fc.constantFrom(...FLOAT_DTYPES),
  offsets: fc.constantFrom(...OFFSETS),
  affine: fc.boolean(),
};

/** Each channel has its own mean and spread, so that a mix-up of channels shows. `valueAt` replaces x. */
function prepare(device, sample) {
  const { shape, dtype = 'float32', seed = 1, channelsLast, offsets = OFFSETS[0], affine = true, valueAt } = sample;
  const random = new Random(seed);
  const wide = wideOf(dtype);
  const table = (low, high) =>
    castValues(
      Array.from({ length: shape[1] }, () => random.uniform(low, high)),
      'float32',
    );
  const [centres, spreads] = [table(-3, 3), table(0.5, 4)];
  const natural = (_, c) => centres[c] + spreads[c] * random.uniform(-1, 1);
  const order = channelsLast ? [0, ...[...shape.keys()].slice(2), 1] : undefined;
  const xAt = (i, c) => (valueAt ?? natural)(i, c, random);
  const dyAt = () => random.uniform(-1, 1.5);
  return {
    wide,
    dtype,
    offsets,
    x: castValues(mapElements(shape, xAt), dtype),
    dy: castValues(mapElements(shape, dyAt), dtype),
    tables: {
      ...(affine && { weight: table(-2, 2), bias: table(-1, 1) }),
      runningMean: table(-1, 1),
      runningVar: table(0.5, 2),
    },
    place: (values, offset, as = dtype) => fenced(values, { shape, dtype: as, device, offset, order }),
    name: `${dtype} [${shape}]${channelsLast ? ' channels-last' : ''} at ${Object.values(offsets)}`,
  };
}

/** First-order bounds on the error of each result before its last rounding, from the reference's own values. */
class ErrorBounds {
  constructor(shape, wide, { mean, variance, std, norm }, { weight, bias, runningMean, runningVar, momentum = 0.1 }) {
    const count = countPerChannel(shape);
    // Long sums add about √count roundings. In float64 nothing wider holds the partial sums, the reference's included.
    this.unit = (32 + Math.sqrt(count) * (wide === 'float64' ? 8 : 0.25)) * epsilon(wide);
    Object.assign(this, { shape, std, normalised: norm, gain: (c) => Math.abs(weight?.[c] ?? 1) });
    // Of the mean's own size only its rounding to the statistics' dtype may show.
    this.mean = Array.from(mean, (value, c) => 2 * epsilon(wide) * Math.abs(value) + this.unit * std[c]);
    this.variance = Array.from(variance, (value, c) => this.unit * value + this.mean[c] ** 2);
    this.deviation = std.map((value) => this.unit * value);
    this.norm = mapElements(shape, (i, c) => this.mean[c] / std[c] + this.unit * Math.abs(norm[i]));
    this.output = mapElements(shape, (i, c) => this.gain(c) * this.norm[i] + this.unit * Math.abs(bias?.[c] ?? 0));
    this.runningMean = this.mean.map((error, c) => momentum * error + this.unit * Math.abs(runningMean[c]));
    this.runningVar = runningVar.map((old, c) => this.unit * (old + 2 * momentum * variance[c]));
  }

  addBackward(dy) {
    const { shape, unit, norm, normalised } = this;
    const count = countPerChannel(shape);
    const tilt = sumPerChannel(shape, (i) => Math.abs(dy[i] * normalised[i]));
    this.weightGrad = sumPerChannel(shape, (i) => Math.abs(dy[i]) * norm[i]);
    this.biasGrad = sumPerChannel(shape, (i) => Math.abs(dy[i]) * unit);
    this.inputGrad = mapElements(shape, (i, c) => {
      const shared = this.weightGrad[c] * Math.abs(normalised[i]) + tilt[c] * norm[i] + this.biasGrad[c];
      return (this.gain(c) / this.std[c]) * (unit * Math.abs(dy[i]) + shared / count);
    });
  }
}

async function assertResults(t, name, results, expected, bounds) {
  for (const [key, tensor] of Object.entries(results)) {
    if (!tensor) continue;
    const { dtype } = tensor;
    const floor = smallestSubnormal(dtype);
    const atol = bounds[key === 'std' ? 'deviation' : key].map((bound) => bound + floor);
    assertClose(t, await tensor.read(), expected[key], { dtype, atol, label: `${name}: ${key}` });
  }
}

const significantStrides = ({ strides, shape }) => strides.filter((_, dim) => shape[dim] > 1);

/** One forward and backward of the layer. Also takes `training`, `activation`, `momentum` and `eps`. */
export async function checkLayer(t, device, sample) {
  const { shape, training = true, activation, affine, momentum, eps } = sample;
  const { x, dy, tables, place, wide, dtype, offsets, name } = prepare(device, sample);
  const options = { ...tables, training, activation, momentum, eps };
  const forward = reference.batchNormForward(x, shape, options);
  const bounds = new ErrorBounds(shape, wide, forward, options);
  if (activation) {
    // Within rounding of ReLU's corner either slope is right, so those elements get no gradient.
    const before = reference.forwardOutput(x, shape, { ...options, ...forward }).output;
    before.forEach((value, i) => Math.abs(value) <= bounds.output[i] && (dy[i] = 0));
  }
  bounds.addBackward(dy);

  const layer = new ws.SyncBatchNorm(shape[1], { device, dtype: wide, activation, affine, momentum, eps });
  layer.training = training;
  const { weight, bias, runningMean, runningVar } = layer;
  const state = { weight: weight?.value, bias: bias?.value, runningMean, runningVar };
  for (const [key, values] of Object.entries(tables)) state[key].write(values);
  const input = place(x, offsets.x);
  const { output, saved } = layer.forward(input);
  const inputGrad = layer.backward(place(dy, offsets.dy), saved);
  for (const result of [output, inputGrad]) {
    t.deepEqual([result.shape, result.dtype, significantStrides(result)], [shape, dtype, significantStrides(input)]);
  }
  const results = { runningMean, runningVar, output, weightGrad: weight?.grad, biasGrad: bias?.grad, inputGrad };
  const expected = { ...forward, ...reference.batchNormBackward(dy, shape, forward, options) };
  await assertResults(t, `${name}${activation ? ' with relu' : ''}`, results, expected, bounds);
  layer.dispose();
}

/** All five stages in a row. Also takes `groupSize`, `momentum`, `eps`, and `giveOut` to pass every `out`. */
export async function checkStages(t, device, sample) {
  const { shape, giveOut, groupSize, momentum, eps } = sample;
  const { x, dy, tables, place, wide, dtype, offsets, name } = prepare(device, sample);
  const settings = { groupSize, momentum, eps };
  const moments = { mean: reference.forwardMean(x, shape) };
  moments.variance = reference.forwardVar(x, shape, moments.mean);
  const forward = { ...moments, ...reference.forwardOutput(x, shape, { ...tables, ...moments, ...settings }) };
  const sums = reference.backwardParam(dy, shape, forward.norm);
  const inputGrad = reference.backwardData(dy, shape, { ...tables, ...forward, ...sums });
  const bounds = new ErrorBounds(shape, wide, forward, { ...tables, momentum });
  bounds.addBackward(dy);

  const tableOf = (values) => fenced(values, { dtype: wide, device, offset: offsets.out });
  const out = {};
  if (giveOut) {
    for (const key of ['mean', 'variance', 'std', 'weightGrad', 'biasGrad']) out[key] = tableOf(tables.runningVar);
    for (const key of ['output', 'norm', 'inputGrad']) out[key] = place(x, offsets.out, key === 'norm' ? wide : dtype);
  }
  const state = Object.fromEntries(Object.entries(tables).map(([key, values]) => [key, tableOf(values)]));
  const [input, gradOutput] = [place(x, offsets.x), place(dy, offsets.dy)];
  const mean = ws.syncBnForwardMean(input, { out: out.mean });
  const variance = ws.syncBnForwardVar(input, mean, { out: out.variance });
  const { output, norm, std } = ws.syncBnForwardOutput(input, {
    mean,
    variance,
    ...state,
    ...settings,
    out: { output: out.output, norm: out.norm, std: out.std },
  });
  const grads = ws.syncBnBackwardParam(gradOutput, norm, {
    out: { weightGrad: out.weightGrad, biasGrad: out.biasGrad },
  });
  const { weight, runningMean, runningVar } = state;
  const dx = ws.syncBnBackwardData(gradOutput, { weight, ...grads, norm, std, out: out.inputGrad });

  const results = { mean, variance, std, norm, output, runningMean, runningVar, ...grads, inputGrad: dx };
  for (const [key, result] of Object.entries(results)) {
    t.is(result.dtype, key === 'output' || key === 'inputGrad' ? dtype : wide, key);
    if (out[key]) t.is(result, out[key], key);
  }
  await assertResults(t, name, results, { ...forward, ...sums, inputGrad }, bounds);
  await assertFencesIntact(t, [...Object.values(out), ...Object.values(state)], name);
}

const planes = (...shapes) => shapes.map((shape) => ({ shape }));
const columns = (...shapes) => shapes.map((shape) => ({ shape, channelsLast: true }));

/** GPU kernels walk long planes one way, and short planes and channels-last another. */
export const SMALL_LAYOUTS = [
  ...planes([2, 3, 8, 8], [2, 3, 65], [3, 5, 9, 9], [3, 2, 128], [1, 2, 1023], [2, 1, 50]),
  ...planes([9, 3, 2], [3, 2, 32], [2, 3, 33], [5, 3, 63], [7, 4, 4, 4], [1, 5], [2, 8], [33, 24]),
  ...columns([2, 3, 5, 5], [2, 7, 3, 3], [2, 64, 3, 3], [3, 257, 1, 2], [2, 4, 2, 3, 2]),
];

/** On a GPU, a block or a cluster of blocks keeps a few of these channels in shared memory. */
export const RESIDENT_LAYOUTS = planes([91, 16, 7, 7], [301, 8, 7, 7], [470, 8, 3, 3], [33, 6, 14, 14], [9, 2, 2048]);

/** Each of these is split over several blocks. */
export const LARGE_LAYOUTS = [
  ...planes([1, 2, 25_001], [2, 2, 128, 96], [200, 3, 9, 9], [1, 600, 72], [200, 5, 7, 7]),
  ...planes([2, 3, 9001], [70, 3, 210]),
  ...columns(
    [5, 1, 63, 63],
    [7, 3, 41, 41],
    [5003, 7],
    [2, 64, 25, 41],
    [1031, 257],
    [9, 4100],
    [70_001, 3],
    [523, 301],
  ),
];
