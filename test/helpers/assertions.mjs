// Each function makes one ava assertion, however long the arrays are.
import { inspect } from 'node:util';
import { WarpstepError } from 'warpstep';
import { epsilon, smallestSubnormal } from '../reference/cast.mjs';

/** How many roundings of the working precision (float32, or float64) a short formula may pile up. */
const ARITHMETIC_ROUNDINGS = 16;

/** One rounding to `dtype` of a result that was worked out in float32, or in float64 for float64. */
export function toleranceFor(dtype) {
  const working = dtype === 'float64' ? 'float64' : 'float32';
  return { rtol: (epsilon(dtype) + ARITHMETIC_ROUNDINGS * epsilon(working)) / 2, atol: smallestSubnormal(dtype) };
}

function report(t, label, problem) {
  if (problem) t.fail(label ? `${label}: ${problem}` : problem);
  else t.pass();
}

function lengthProblem(actual, expected) {
  return actual.length === expected.length ? undefined : `got ${actual.length} values, expected ${expected.length}`;
}

const mismatchAt = (index, actual, expected) =>
  `at ${index}: got ${inspect(actual[index])}, expected ${inspect(expected[index])}`;

/** The error as a multiple of what is allowed. NaN and infinities must match exactly. */
function excessOf(actual, expected, allowed) {
  if (actual === expected || Object.is(actual, expected)) return 0;
  return Number.isFinite(actual) && Number.isFinite(expected) ? Math.abs(actual - expected) / allowed : Infinity;
}

function closenessProblem(actual, expected, allowedAt) {
  let [count, worstIndex, worstExcess] = [0, -1, 0];
  for (let index = 0; index < expected.length; index++) {
    const excess = excessOf(actual[index], expected[index], allowedAt(index));
    if (excess <= 1) continue;
    count++;
    if (worstIndex < 0 || excess > worstExcess) [worstIndex, worstExcess] = [index, excess];
  }
  if (count === 0) return undefined;
  const worst = `${mismatchAt(worstIndex, actual, expected)} ± ${allowedAt(worstIndex)}`;
  return `${count} of ${expected.length} values are off; worst ${worst}`;
}

/**
 * Checks |actual - expected| <= atol + rtol * max(|expected|, scale) for every element.
 * - dtype ('float32') picks rtol and atol, unless they are given
 * - scale is the size of the terms behind a result that cancels
 * - atol and scale are each a number, or an array with one per element
 */
export function assertClose(t, actual, expected, { dtype = 'float32', label, scale = 0, ...overrides } = {}) {
  const { rtol, atol } = { ...toleranceFor(dtype), ...overrides };
  const at = (bound, index) => (typeof bound === 'number' ? bound : bound[index]);
  const allowedAt = (index) => at(atol, index) + rtol * Math.max(Math.abs(expected[index]), at(scale, index));
  report(t, label, lengthProblem(actual, expected) ?? closenessProblem(actual, expected, allowedAt));
}

const isSame = (a, b) => (Array.isArray(b) ? Object.is(a[0], b[0]) && Object.is(a[1], b[1]) : Object.is(a, b));

function identityProblem(actual, expected) {
  let [count, first] = [0, -1];
  for (let index = expected.length - 1; index >= 0; index--) {
    if (!isSame(actual[index], expected[index])) [count, first] = [count + 1, index];
  }
  if (count === 0) return undefined;
  return `${count} of ${expected.length} values differ; first ${mismatchAt(first, actual, expected)}`;
}

/** Exact equality of numbers, bigints or [re, im] pairs: NaN equals NaN, and -0 differs from 0. */
export function assertSame(t, actual, expected, label) {
  report(t, label, lengthProblem(actual, expected) ?? identityProblem(actual, expected));
}

/** `action` throws a WarpstepError of this code, whose message matches the RegExp if one is given. */
export function assertThrows(t, action, code, message) {
  return t.throws(action, { instanceOf: WarpstepError, code, ...(message && { message }) }, String(action));
}

/** The same for a promise, or a function that returns one. A function may also throw before it returns. */
export function assertRejects(t, action, code, message) {
  const attempt = async () => (typeof action === 'function' ? action() : action);
  return t.throwsAsync(attempt, { instanceOf: WarpstepError, code, ...(message && { message }) });
}

export function assertInvalid(t, action, message) {
  return assertThrows(t, action, 'ERR_INVALID_ARGUMENT', message);
}

/**
 * assertClose's options for sums of `inputs` values that are stored as `dtype`. `magnitudes` are the sums of the terms'
 * absolute values, and `roundings` is how many units of the working precision the additions may lose of them.
 */
export function summed({ dtype, inputs = dtype, magnitudes, roundings }) {
  const unit = roundings * epsilon(inputs === 'float64' ? inputs : 'float32');
  return { dtype, atol: magnitudes.map((magnitude) => unit * magnitude + smallestSubnormal(dtype)) };
}
