// Turns a product of any views into strided batched GEMMs, and copies only what those cannot read or write in place.
import { CPU } from '../runtime/device.js';
import { addInto } from '../tensor/arithmetic.js';
import { copy, fill } from '../tensor/copy.js';
import { BYTES, type DType, wideOf } from '../tensor/dtype.js';
import { overlaps } from '../tensor/overlap.js';
import { broadcast, permute, slice, transpose, tryReshape } from '../tensor/reshaping.js';
import { broadcastShapes, type Shape, sizeOf } from '../tensor/shape.js';
import { restride, segment, type View } from '../tensor/view.js';
import { gemm, gemmPadded, isMatrices, isRowMajor, type Method, methodFor, takesBias } from './gemm-methods.js';
import type { Launch } from './launch.js';

/** A GEMM that moves this many bytes is worth a launch of its own. Smaller ones are copied into one batch. */
const BYTES_WORTH_A_LAUNCH = { cpu: 16 << 10, gpu: 32 << 20 };

/** The view itself if it is row-major or column-major, with or without gaps, or else a copy. */
export function asMatrices(call: Launch, view: View): View {
  return isMatrices(view) ? view : call.copyOf(view);
}

function asFactor(call: Launch, view: View, wide: DType): View {
  return wideOf(view.dtype) === wide ? asMatrices(call, view) : call.copyOf(view, undefined, wide);
}

function reshaped(call: Launch, view: View, shape: Shape): View {
  return tryReshape(view, shape) ?? segment(call.copyOf(view), 0, shape);
}

const withBatches = ({ shape }: View, batches: Shape) =>
  batches.concat(shape[shape.length - 2], shape[shape.length - 1]);

/** The view as one batch of matrices, if its leading dims have one stride between them. */
function flattened(view: View): View | undefined {
  const { shape, strides } = view;
  const rows = shape.length - 2;
  let count = 1;
  let stride = 0;
  for (let dim = rows - 1; dim >= 0; count *= shape[dim--]) {
    if (count === 1) stride = strides[dim];
    else if (shape[dim] > 1 && strides[dim] !== count * stride) return undefined;
  }
  return restride(view, [count, shape[rows], shape[rows + 1]], [stride, strides[rows], strides[rows + 1]]);
}

/** Dense memory for the view's matrices, in their orientation, which spares a copy a transposition. */
function gathered(call: Launch, view: View, withValues: boolean): View {
  if (!isRowMajor(view)) return transpose(gathered(call, transpose(view), withValues));
  return withValues ? call.copyOf(view) : call.allocate(view.shape, view.dtype);
}

/** A GEMM has one batch stride, and attention's heads, sliced out of [batch, time, width], have two. */
function gemmBatches(call: Launch, method: Method, out: View, left: View, right: View, accumulate: boolean): void {
  const batches = out.shape.slice(0, -2);
  const a = broadcast(call.op, 'a factor', left, withBatches(left, batches));
  const b = broadcast(call.op, 'a factor', right, withBatches(right, batches));
  const target = flattened(out);
  const first = flattened(a);
  const second = flattened(b);
  if (target && first && second) {
    gemm(call, method, target, first, second, accumulate);
    return;
  }
  const shortest = Math.min(...batches.filter((extent) => extent > 1));
  const bytes = out.size * BYTES[out.dtype] + (a.size + b.size) * BYTES[a.dtype];
  if (bytes >= shortest * BYTES_WORTH_A_LAUNCH[call.place === CPU ? 'cpu' : 'gpu']) {
    const dim = batches.indexOf(shortest);
    for (let index = 0; index < shortest; index++) {
      const part = (view: View) => slice(view, dim, index, index + 1);
      gemmBatches(call, method, part(out), part(a), part(b), accumulate);
    }
    return;
  }
  const product = target ? out : gathered(call, out, accumulate);
  gemmBatches(
    call,
    method,
    product,
    first ? a : gathered(call, a, true),
    second ? b : gathered(call, b, true),
    accumulate,
  );
  if (!target) copy(call.op, out, product);
}

/** out = a b + bias, or out += that. Leading dims broadcast, any strides will do, and `out` may overlap the rest. */
export function multiply(call: Launch, out: View, a: View, b: View, accumulate: boolean, bias?: View): void {
  if (out.size === 0) return;
  const { op } = call;
  const k = a.shape[a.shape.length - 1];
  if (out.shape.length > 2 && b.shape.length === 2) {
    const rows = tryReshape(out, [out.size / b.shape[1], b.shape[1]]);
    if (rows) {
      multiply(call, rows, reshaped(call, a, [rows.shape[0], k]), b, accumulate, bias);
      return;
    }
  }
  const wide = wideOf(out.dtype);
  const first = asFactor(call, a, wide);
  const second = asFactor(call, b, wide);
  const addend = bias && overlaps(bias, out) ? call.copyOf(bias) : call.input(bias);
  const target = out.flags === 0 ? out : call.allocate(out.shape, out.dtype);
  if (target !== out && accumulate) copy(op, target, out);
  const writable = isMatrices(target) && !overlaps(target, first) && !overlaps(target, second);
  const method = methodFor(out, first, second, addend !== undefined);
  const fuses = addend && !accumulate && writable && k > 0 && takesBias(method, target, first, second, addend);
  const fused = fuses ? addend : undefined;
  // cuBLAS rounds a product to 16 bits before it adds it to `out`, even on tensor cores, so such sums are made here.
  const sumsApart = out.dtype !== wide && (addend !== fused || (accumulate && !(writable && method === 'small')));
  const direct = writable && !sumsApart;
  const product = direct ? target : call.allocate(out.shape, sumsApart ? wide : out.dtype);
  const inPlace = accumulate && direct;

  if (k === 0) {
    if (!inPlace) fill(op, product, 0);
  } else if (method === 'padded') {
    gemmPadded(call, product, first, second, inPlace, fused);
  } else if (out.shape.length === 2) {
    gemm(call, method, product, first, second, inPlace, fused);
  } else {
    gemmBatches(call, method, product, first, second, inPlace);
  }

  const addsOld = accumulate && !direct;
  const addsBias = addend && !fused;
  if (addsBias) addInto(op, addsOld ? product : target, product, broadcast(op, 'bias', addend, out.shape));
  if (addsOld) addInto(op, target, product, target);
  else if (!direct && !addsBias) copy(op, target, product);
  if (target !== out) copy(op, out, target);
}

function coversBatchesOf(out: View, { shape }: View): boolean {
  if (shape.length !== out.shape.length) return false;
  for (let dim = 0; dim < shape.length - 2; dim++) if (shape[dim] !== out.shape[dim]) return false;
  return true;
}

/**
 * `multiply` without a bias, summed over the leading dims along which `out` broadcasts to the product. Those dims join K,
 * so the GEMM makes the sum, in its own precision.
 */
export function multiplyAndSum(call: Launch, out: View, a: View, b: View, accumulate: boolean): void {
  if (coversBatchesOf(out, a) && coversBatchesOf(out, b)) {
    multiply(call, out, a, b, accumulate);
    return;
  }
  const batches = broadcastShapes(a.shape.slice(0, -2), b.shape.slice(0, -2)) as Shape;
  const added = batches.length + 2 - out.shape.length;
  const dims = [...batches.keys()];
  const summed = dims.filter((dim) => dim < added || out.shape[dim - added] !== batches[dim]);
  const kept = dims.filter((dim) => !summed.includes(dim));
  const [rows, columns] = [dims.length, dims.length + 1];
  const [m, n] = out.shape.slice(-2);
  const k = sizeOf(summed.map((dim) => batches[dim])) * a.shape[a.shape.length - 1];
  const fold = (view: View, order: number[], matrix: Shape) => {
    const spread = broadcast(call.op, 'a factor', view, withBatches(view, batches));
    return reshaped(call, permute(spread, [...kept, ...order]), [...kept.map((dim) => batches[dim]), ...matrix]);
  };
  const target = tryReshape(out, [...kept.map((dim) => batches[dim]), m, n]) as View;
  const first = fold(a, [rows, ...summed, columns], [m, k]);
  multiply(call, target, first, fold(b, [...summed, rows, columns], [k, n]), accumulate);
}
