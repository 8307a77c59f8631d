// Both focal losses in plain float64. Arrays are row-major, and options have the library's names and defaults.

const softplus = (z) => Math.max(z, 0) + Math.log1p(Math.exp(-Math.abs(z)));
const sigmoid = (z) => 1 / (1 + Math.exp(-z));

function sigmoidRow(logits, label, { gamma, alpha }) {
  const [loss, grad] = [[], []];
  logits.forEach((x, column) => {
    const [sign, balance] = column === label ? [1, alpha] : [-1, 1 - alpha];
    const z = sign * x;
    const focus = balance * (gamma === 0 ? 1 : Math.exp(-gamma * softplus(z)));
    // σ(z)·sp(−z) tends to 0 as z falls without bound.
    const entropy = z === -Infinity ? 0 : sigmoid(z) * softplus(-z);
    loss.push(focus * softplus(-z));
    grad.push(-sign * focus * (sigmoid(-z) + gamma * entropy));
  });
  return { loss, grad };
}

/** One by one, hundreds of equal small terms would each round the same way. */
function pairwiseSum(values, begin = 0, end = values.length) {
  if (end - begin === 1) return values[begin];
  const middle = (begin + end) >> 1;
  return pairwiseSum(values, begin, middle) + pairwiseSum(values, middle, end);
}

function softmaxOf(logits, label) {
  const largest = logits.reduce((a, b) => Math.max(a, b));
  const powers = logits.map((x) => Math.exp(x - largest));
  const others = pairwiseSum(powers.with(label, 0));
  const total = others + powers[label];
  // log1p keeps the tiny loss of a confident row.
  const l = logits[label] === largest ? -Math.log1p(others) : logits[label] - largest - Math.log(total);
  return { probabilities: powers.map((power) => power / total), l };
}

function softmaxRow(row, label, { gamma, alpha, input = 'logits' }) {
  const { probabilities, l } =
    input === 'logits' ? softmaxOf(row, label) : { probabilities: row, l: Math.log(row[label]) };
  const q = -Math.expm1(l);
  const r = q === 0 ? 1 : -l / q;
  const focus = alpha * q ** gamma;
  const slope = -focus * (1 + (l === -Infinity ? 0 : gamma * Math.exp(l) * r));
  return { loss: [-focus * l], grad: probabilities.map((p, column) => slope * (column === label ? q : -p)) };
}

function overRows(rowFormula, lossesPerRow, logits, labels, classes, options) {
  const { gamma = 2, alpha = 0.25, reduction = 'mean', weight, gradOutput = 1, input } = options;
  const divisor = reduction === 'mean' ? (options.normalizer ?? labels.length) || 1 : 1;
  const upstream = (row, column) =>
    typeof gradOutput === 'number' ? gradOutput : gradOutput[row * lossesPerRow + (column % lossesPerRow)];
  const losses = new Float64Array(labels.length * lossesPerRow);
  const grad = new Float64Array(labels.length * classes);
  Array.from(labels, Number).forEach((label, row) => {
    if (label < 0) return;
    const values = Array.from(logits.slice(row * classes, (row + 1) * classes));
    const result = rowFormula(values, label, { gamma, alpha, input });
    const factor = (weight?.[label] ?? 1) / divisor;
    result.loss.forEach((value, column) => (losses[row * lossesPerRow + column] = value * factor));
    result.grad.forEach((value, column) => (grad[row * classes + column] = value * factor * upstream(row, column)));
  });
  return { loss: reduction === 'none' ? losses : Float64Array.of(losses.reduce((a, b) => a + b, 0)), grad };
}

/** Returns { loss, grad } as Float64Arrays; a reduced loss has one element. */
export function sigmoidFocal(logits, labels, classes, options = {}) {
  return overRows(sigmoidRow, classes, logits, labels, classes, options);
}

/** Returns { loss, grad } as Float64Arrays; a reduced loss has one element. */
export function softmaxFocal(logits, labels, classes, options = {}) {
  return overRows(softmaxRow, 1, logits, labels, classes, options);
}
