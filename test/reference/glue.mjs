// The glue ops in float64, over row-major arrays.
import { sizeOf } from './layout.mjs';

export const absolute = (values) => values.map(Math.abs);

/** a [m, k] times b [k, n]. */
export function matmul(a, b, { m, k, n }) {
  const product = Array(m * n).fill(0);
  for (let row = 0; row < m; row++) {
    for (let inner = 0; inner < k; inner++) {
      for (let column = 0; column < n; column++)
        product[row * n + column] += a[row * k + inner] * b[inner * n + column];
    }
  }
  return product;
}

/** Carries what each addition rounds away, so that a long sum is good enough to judge float64. */
function compensatedSum(count, termAt) {
  let [total, lost] = [0, 0];
  for (let index = 0; index < count; index++) {
    const term = termAt(index);
    const next = total + term;
    lost += Math.abs(total) >= Math.abs(term) ? total - next + term : term - next + total;
    total = next;
  }
  return Number.isFinite(total) ? total + lost : total;
}

/** Along `dim`, or of everything if it is undefined. */
export function sum(values, shape, dim) {
  if (dim === undefined) return sum(values, [values.length], 0);
  const [outer, length, inner] = [sizeOf(shape.slice(0, dim)), shape[dim], sizeOf(shape.slice(dim + 1))];
  return Array.from({ length: outer * inner }, (_, at) => {
    const first = Math.floor(at / inner) * length * inner + (at % inner);
    return compensatedSum(length, (index) => values[first + index * inner]);
  });
}

export function rowsOf(values, length) {
  return Array.from({ length: values.length / length }, (_, row) => values.slice(row * length, (row + 1) * length));
}

export function softmax(row) {
  const largest = row.reduce((a, b) => Math.max(a, b));
  const powers = row.map((value) => Math.exp(value - largest));
  const [total] = sum(powers);
  return powers.map((power) => power / total);
}

/** The first NaN, or else the first of the largest values. */
export function argmax(row) {
  const largest = row.reduce((a, b) => Math.max(a, b));
  return row.findIndex((value) => Number.isNaN(value) || value === largest);
}

export const relu = (value) => (value > 0 || Number.isNaN(value) ? value : 0);
export const reluBackward = (gradient, output) => (output > 0 ? gradient : 0);
