// How console.log shows a tensor's values.
import { copy, withTemporary } from './copy.js';
import { peekSync } from './host-transfer.js';
import { elementAt, type NestedValues } from './nested.js';
import { slice } from './reshaping.js';
import { type Shape, sizeOf } from './shape.js';
import type { View } from './view.js';

const OP = 'inspect';
const MOST_VALUES = 256;
const SIGNIFICANT_DIGITS = 5;
const LINE_LENGTH = 100;

/** The whole shape if it is small, or else as many of the first and last three along each dim as fit. */
function shownShape({ shape, size }: View): Shape {
  if (size <= MOST_VALUES) return shape;
  const cutTo = (most: number) => shape.map((extent) => Math.min(extent, most));
  return [6, 4].map(cutTo).find((shown) => sizeOf(shown) <= MOST_VALUES) ?? cutTo(2);
}

/** Fills `shown` with the corners of `whole`, so that only what is printed leaves the device. */
function gatherCorners(shown: View, whole: View): void {
  const dim = shown.shape.findIndex((extent, i) => extent < whole.shape[i]);
  if (dim < 0) {
    copy(OP, shown, whole);
    return;
  }
  const half = shown.shape[dim] / 2;
  gatherCorners(slice(shown, dim, 0, half), slice(whole, dim, 0, half));
  gatherCorners(slice(shown, dim, -half), slice(whole, dim, -half));
}

function formatElement(value: NestedValues, isFloat: boolean): string {
  if (Array.isArray(value)) {
    const [re, im] = value.map((part) => formatElement(part, true));
    return `${re}${im.startsWith('-') ? '' : '+'}${im}i`;
  }
  if (typeof value !== 'number' || !isFloat) return String(value);
  if (Object.is(value, -0)) return '-0';
  const rounded = Number(value.toPrecision(SIGNIFICANT_DIGITS));
  // Trailing zeros would pass for digits.
  return Math.abs(rounded) >= 10 ** SIGNIFICANT_DIGITS && rounded !== value ? rounded.toExponential() : String(rounded);
}

const block = (lines: string[]) => `[\n  ${lines.join(',\n').replaceAll('\n', '\n  ')}\n]`;

function formatRow(cells: string[]): string {
  const perLine = Math.floor(LINE_LENGTH / (cells[0].length + 2));
  const lines = [];
  for (let start = 0; start < cells.length; start += perLine)
    lines.push(cells.slice(start, start + perLine).join(', '));
  return lines.length === 1 ? `[${lines[0]}]` : block(lines);
}

/** Waits for the current stream, and leaves any late error for the next read. */
export function formatValues(view: View): string {
  if (view.size === 0) return '[]';
  const { dtype } = view;
  const shape = shownShape(view);
  const values = withTemporary(OP, view.storage.place, shape, dtype, (shown) => {
    gatherCorners(shown, view);
    return peekSync(OP, shown);
  });
  const isFloat = dtype.includes('float');
  const cells = Array.from({ length: sizeOf(shape) }, (_, i) => formatElement(elementAt(values, dtype, i), isFloat));
  const width = Math.max(...cells.map(({ length }) => length));
  let next = 0;
  const format = (dim: number): string => {
    if (dim === shape.length) return cells[next++].padStart(width);
    const items = Array.from({ length: shape[dim] }, () => format(dim + 1));
    if (shape[dim] < view.shape[dim]) items.splice(shape[dim] / 2, 0, '...');
    return dim === shape.length - 1 ? formatRow(items) : block(items);
  };
  return format(0);
}
