// The focal losses and cross entropy in plain float64. Arrays are row-major, and options have the library's names and defaults.

const softplus = (z) => Math.max(z, 0) + Math.log1p(Math.exp(-Math.abs(z)));
const sigmoid = (z) => 1 / (1 + Math.exp(-z));

function sigmoidRow(logits, label, { gamma, alpha }) {
  const [loss, grad] = [[], []];
  logits.forEach((x, column) => {
    const [sign, balance] = column === label ? [1, alpha ?? 1] : [-1, 1 - (alpha ?? 0)];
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

/** The loss of a label whose probability is e^l, and the factor of softmax − onehot in its gradient. */
function focusOn(l, gamma) {
  const q = -Math.expm1(l);
  const r = q === 0 ? 1 : -l / q;
  return { q, loss: -(q ** gamma) * l, slope: q ** gamma * (1 + (l === -Infinity ? 0 : gamma * Math.exp(l) * r)) };
}

function softmaxRow(row, label, { gamma, alpha, input = 'logits' }) {
  const { probabilities, l } =
    input === 'logits' ? softmaxOf(row, label) : { probabilities: row, l: Math.log(row[label]) };
  const { loss, slope, q } = focusOn(l, gamma);
  const factor = alpha ?? 1;
  return {
    loss: [factor * loss],
    grad: probabilities.map((p, column) => factor * slope * (column === label ? -q : p)),
  };
}

/** A row's formula for soft targets: it gets the targets in place of a label, and applies the class weights. */
function softSigmoidRow(logits, targets, { gamma, alpha, weight }) {
  const [loss, grad, scale] = [[], [], []];
  logits.forEach((x, column) => {
    const [t, p, q] = [targets[column], sigmoid(x), sigmoid(-x)];
    const entropy = (t === 0 ? 0 : t * softplus(-x)) + (t === 1 ? 0 : (1 - t) * softplus(x));
    const wrong = t * q + (1 - t) * p;
    const factor = (weight?.[column] ?? 1) * (alpha === null ? 1 : alpha * t + (1 - alpha) * (1 - t));
    const throughFocus = gamma === 0 || p * q === 0 ? 0 : gamma * wrong ** (gamma - 1) * (1 - 2 * t) * p * q * entropy;
    loss.push(factor * wrong ** gamma * entropy);
    grad.push(factor * (throughFocus + wrong ** gamma * ((1 - t) * p - t * q)));
    scale.push(factor * (Math.abs(throughFocus) + wrong ** (gamma + 1)));
  });
  return { loss, grad, scale };
}

/** The sum over classes of the loss that each would have as the label, times its target. */
function softSoftmaxRow(row, targets, { gamma, alpha, input = 'logits', weight }) {
  const top = row.reduce((best, x, column) => (x > row[best] ? column : best), 0);
  const { probabilities, l } = input === 'logits' ? softmaxOf(row, top) : { probabilities: row };
  const terms = row.map((x, column) => {
    if (targets[column] === 0) return { loss: 0, slope: 0 };
    const { loss, slope } = focusOn(input === 'logits' ? l + (x - row[top]) : Math.log(x), gamma);
    const share = targets[column] * (weight?.[column] ?? 1) * (alpha ?? 1);
    return { loss: share * loss, slope: share * slope };
  });
  const slopes = terms.map(({ slope }) => slope);
  const [all, besideTop] = [pairwiseSum(slopes), pairwiseSum(slopes.with(top, 0))];
  const belowOne = input === 'logits' ? -Math.expm1(l) : 1 - row[top];
  // The two parts of each class's gradient, which cancel where the probability meets the target.
  const parts = probabilities.map((p, column) =>
    column === top ? [p * besideTop, belowOne * slopes[top]] : [p * all, slopes[column]],
  );
  return {
    loss: [pairwiseSum(terms.map(({ loss }) => loss))],
    grad: parts.map(([up, down]) => up - down),
    scale: parts.map(([up, down]) => up + down),
  };
}

/** `solve(values, row)` gives a row's results, or nothing for one that is ignored. */
function overRows(solve, lossesPerRow, logits, classes, { reduction = 'mean', normalizer, gradOutput = 1 }) {
  const rows = logits.length / classes;
  const normalizers = reduction === 'mean' ? [normalizer ?? rows].flat() : [1];
  const upstream = (row, column) =>
    typeof gradOutput === 'number' ? gradOutput : gradOutput[row * lossesPerRow + (column % lossesPerRow)];
  const losses = new Float64Array(rows * lossesPerRow);
  const [grad, scale] = [new Float64Array(logits.length), new Float64Array(logits.length)];
  for (let row = 0; row < rows; row++) {
    const result = solve(Array.from(logits.slice(row * classes, (row + 1) * classes)), row);
    if (!result) continue;
    const factor = (result.weight ?? 1) / (normalizers[Math.floor((row * normalizers.length) / rows)] || 1);
    result.loss.forEach((value, column) => (losses[row * lossesPerRow + column] = value * factor));
    result.grad.forEach((value, column) => (grad[row * classes + column] = value * factor * upstream(row, column)));
    result.scale?.forEach(
      (value, column) => (scale[row * classes + column] = Math.abs(value * factor * upstream(row, column))),
    );
  }
  return { loss: reduction === 'none' ? losses : Float64Array.of(losses.reduce((a, b) => a + b, 0)), grad, scale };
}

const counts = (label, { ignoreIndex }) => label >= 0 && Number(label) !== ignoreIndex;
const rowOf = (values, row, classes) => Array.from(values.slice(row * classes, (row + 1) * classes));

function focal(hardRow, softRow, lossesPerRow, logits, labels, classes, options) {
  const settings = { ...options, gamma: options.gamma ?? 2, alpha: options.alpha === undefined ? 0.25 : options.alpha };
  const solve = (values, row) =>
    options.soft
      ? softRow(values, rowOf(labels, row, classes), settings)
      : counts(labels[row], options) && {
          ...hardRow(values, Number(labels[row]), settings),
          weight: options.weight?.[labels[row]],
        };
  return overRows(solve, lossesPerRow, logits, classes, options);
}

// Each returns { loss, grad, scale } as Float64Arrays. A reduced loss has one element, and `scale` is the size of the
// terms behind a gradient that cancels. With the option `soft`, labels are a target for each logit.

export function sigmoidFocal(logits, labels, classes, options = {}) {
  return focal(sigmoidRow, softSigmoidRow, classes, logits, labels, classes, options);
}

export function softmaxFocal(logits, labels, classes, options = {}) {
  return focal(softmaxRow, softSoftmaxRow, 1, logits, labels, classes, options);
}

export function crossEntropy(logits, labels, classes, options = {}) {
  const { soft, weight, labelSmoothing = 0 } = options;
  const solve = (values, row) => {
    if (!soft && !counts(labels[row], options)) return undefined;
    const targets = soft
      ? rowOf(labels, row, classes)
      : values.map((_, column) => Number(column === Number(labels[row])));
    const smoothed = targets.map((target) => (1 - labelSmoothing) * target + labelSmoothing / classes);
    return softSoftmaxRow(values, smoothed, { gamma: 0, alpha: null, weight });
  };
  const counted = () =>
    labels.reduce((total, label) => total + (counts(label, options) ? (weight?.[label] ?? 1) : 0), 0);
  return overRows(solve, 1, logits, classes, {
    ...options,
    normalizer: options.normalizer ?? (soft ? undefined : counted()),
  });
}
