// The general ops and their derivatives in float64, over row-major arrays.
import { rowsOf, softmax, sum } from './glue.mjs';
import { broadcast, sizeOf } from './layout.mjs';

const total = (values) => sum(values)[0];
export const mean = (values) => total(values) / values.length;

const normalDensity = (x) => Math.exp((-x * x) / 2) / Math.sqrt(2 * Math.PI);

/** By the series x + x³/3 + x⁵/15 + ..., whose terms all have one sign. */
function normalCdf(x) {
  if (Math.abs(x) > 9) return x > 0 ? 1 : 0;
  const terms = [x];
  while (Math.abs(terms.at(-1)) > 1e-20) terms.push((terms.at(-1) * x * x) / (2 * terms.length + 1));
  return 0.5 + normalDensity(x) * total(terms);
}

const sigmoid = (x) => 1 / (1 + Math.exp(-x));
const geluAngle = (x) => Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3);

/** Each is [value, slope]. */
export const UNARY = {
  neg: [(x) => -x, () => -1],
  abs: [Math.abs, Math.sign],
  exp: [Math.exp, Math.exp],
  log: [Math.log, (x) => 1 / x],
  sqrt: [Math.sqrt, (x) => 0.5 / Math.sqrt(x)],
  relu: [(x) => Math.max(x, 0), (x) => Number(x > 0)],
  sigmoid: [sigmoid, (x) => sigmoid(x) * sigmoid(-x)],
  tanh: [Math.tanh, (x) => 1 / Math.cosh(x) ** 2],
  silu: [(x) => x * sigmoid(x), (x) => sigmoid(x) * (1 + x * sigmoid(-x))],
  gelu: [(x) => x * normalCdf(x), (x) => normalCdf(x) + x * normalDensity(x)],
  geluTanh: [
    (x) => (x * (1 + Math.tanh(geluAngle(x)))) / 2,
    (x) =>
      (1 +
        Math.tanh(geluAngle(x)) +
        (x * Math.sqrt(2 / Math.PI) * (1 + 3 * 0.044715 * x * x)) / Math.cosh(geluAngle(x)) ** 2) /
      2,
  ],
};

export const BINARY = {
  add: (a, b) => a + b,
  sub: (a, b) => a - b,
  mul: (a, b) => a * b,
  div: (a, b) => a / b,
  maximum: Math.max,
  minimum: Math.min,
};

export const COMPARISONS = {
  less: (a, b) => a < b,
  lessEqual: (a, b) => a <= b,
  greater: (a, b) => a > b,
  greaterEqual: (a, b) => a >= b,
  equal: (a, b) => a === b,
  notEqual: (a, b) => a !== b,
};

/** For each result of reducing `dims`, the places of the elements that go into it. */
export function placesAlong(shape, dims) {
  const kept = shape.map((extent, dim) => (dims.includes(dim) ? 1 : extent));
  const groups = Array.from({ length: sizeOf(kept) }, () => []);
  broadcast([...groups.keys()], kept, shape).forEach((result, place) => groups[result].push(place));
  return groups;
}

/** Replaces each line along `dim` by what `fn` makes of that line of every array. */
export function mapLines(shape, dim, arrays, fn) {
  const results = Array(sizeOf(shape));
  for (const places of placesAlong(shape, [dim])) {
    const line = fn(...arrays.map((values) => places.map((place) => values[place])));
    places.forEach((place, index) => (results[place] = line[index]));
  }
  return results;
}

export function logSoftmax(row) {
  const largest = row.reduce((a, b) => Math.max(a, b));
  const shift = Math.log(total(row.map((x) => Math.exp(x - largest))));
  return row.map((x) => x - largest - shift);
}

export function softmaxGradient(row, grads) {
  const probabilities = softmax(row);
  const expected = total(grads.map((grad, index) => grad * probabilities[index]));
  return probabilities.map((p, index) => p * (grads[index] - expected));
}

export function logSoftmaxGradient(row, grads) {
  const all = total(grads);
  return softmax(row).map((p, index) => grads[index] - p * all);
}

/** The result, and the gradients that `grads` gives x, the weight and the bias. */
export function layerNorm(values, grads, { weight, bias, eps = 1e-5 }) {
  const width = weight.length;
  const [y, gradX, products] = [[], [], []];
  rowsOf(values, width).forEach((row, index) => {
    const centre = mean(row);
    const deviation = Math.sqrt(mean(row.map((x) => (x - centre) ** 2)) + eps);
    const normalized = row.map((x) => (x - centre) / deviation);
    const scaled = weight.map((w, column) => w * grads[index * width + column]);
    const [level, tilt] = [mean(scaled), mean(scaled.map((grad, column) => grad * normalized[column]))];
    normalized.forEach((z, column) => {
      y.push(z * weight[column] + bias[column]);
      gradX.push((scaled[column] - level - z * tilt) / deviation);
      products.push(z * grads[index * width + column]);
    });
  });
  const shape = [values.length / width, width];
  return { y, gradX, gradWeight: sum(products, shape, 0), gradBias: sum(grads, shape, 0) };
}
