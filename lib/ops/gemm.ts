// Turns a product of any views into strided batched GEMMs, and copies only what those cannot read or write in place.
import { native } from '../runtime/addon.js';
import { CPU } from '../runtime/device.js';
import { addInto } from '../tensor/arithmetic.js';
import { copy, fill } from '../tensor/copy.js';
import { BYTES, type DType, wideOf } from '../tensor/dtype.js';
import { overlaps } from '../tensor/overlap.js';
import { broadcast, permute, transpose, tryReshape } from '../tensor/reshaping.js';
import { broadcastShapes, type Shape, sizeOf } from '../tensor/shape.js';
import { optionalSlot, restride, segment, slot, type View } from '../tensor/view.js';
import type { Launch } from './launch.js';

export const MAX_EXTENT = 2 ** 31 - 1;

/** A GEMM that moves this many bytes is worth a launch of its own. Smaller ones are copied into one batch. */
const BYTES_WORTH_A_LAUNCH = { cpu: 16 << 10, gpu: 32 << 20 };

/** The leading dimension of the last two dims, or 0 if they are not laid out that way. */
function leadingOf({ shape, strides, flags }: View, transposed: boolean): number {
  const inner = shape.length - (transposed ? 2 : 1);
  const outer = shape.length - (transposed ? 1 : 2);
  if (flags !== 0 || (strides[inner] !== 1 && shape[inner] !== 1)) return 0;
  if (shape[outer] === 1) return shape[inner];
  return strides[outer] >= shape[inner] && strides[outer] <= MAX_EXTENT ? strides[outer] : 0;
}

const isRowMajor = (view: View) => leadingOf(view, false) > 0;
const isMatrices = (view: View) => isRowMajor(view) || leadingOf(view, true) > 0;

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

const withBatches = (view: View, batches: Shape) => [...batches, ...view.shape.slice(-2)];

/** One launch. The views are matrices, or batches of them along dim 0. */
function gemm(call: Launch, out: View, a: View, b: View, accumulate: boolean, bias?: View): void {
  if (!isRowMajor(out)) {
    gemm(call, transpose(out), transpose(b), transpose(a), accumulate);
    return;
  }
  const last = out.shape.length - 1;
  const batches = last > 1 ? out.shape[0] : 1;
  const aTransposed = !isRowMajor(a);
  const bTransposed = !isRowMajor(b);
  native.matmul(
    call.stream,
    batches,
    out.shape[last - 1],
    out.shape[last],
    a.shape[last],
    aTransposed,
    leadingOf(a, aTransposed),
    batches > 1 ? a.strides[0] : 0,
    slot(a),
    bTransposed,
    leadingOf(b, bTransposed),
    batches > 1 ? b.strides[0] : 0,
    slot(b),
    leadingOf(out, false),
    batches > 1 ? out.strides[0] : 0,
    slot(out),
    accumulate,
    optionalSlot(bias),
  );
}

/** A GEMM has one batch stride, and attention's heads, sliced out of [batch, time, width], have two. */
function gemmBatches(call: Launch, out: View, a: View, b: View, accumulate: boolean): void {
  const batches = out.shape.slice(0, -2);
  const count = sizeOf(batches);
  const views = [out, a, b].map((view) => broadcast(call.op, 'a factor', view, withBatches(view, batches)));
  const flat = views.map((view) => tryReshape(view, withBatches(view, [count])));
  const shortest = Math.min(...batches.filter((extent) => extent > 1));
  const bytes = views.reduce((total, { size, dtype }) => total + size * BYTES[dtype], 0);
  const worthALaunch = BYTES_WORTH_A_LAUNCH[call.place === CPU ? 'cpu' : 'gpu'];
  if (flat.includes(undefined) && bytes >= shortest * worthALaunch) {
    const dim = batches.indexOf(shortest);
    for (let index = 0; index < shortest; index++) {
      const [target, first, second] = views.map((view) =>
        restride(view, view.shape.with(dim, 1), view.strides, view.offset + index * view.strides[dim]),
      );
      gemmBatches(call, target, first, second, accumulate);
    }
    return;
  }
  // A copy keeps the matrices' orientation, which spares it a transposition.
  const gather = (view: View, values: boolean): View => {
    if (!isRowMajor(view)) return transpose(gather(transpose(view), values));
    return values ? call.copyOf(view) : call.allocate(view.shape, view.dtype);
  };
  const whole = views.map((view, i) => (flat[i] ? view : gather(view, i > 0 || accumulate)));
  const [target, first, second] = whole.map((view, i) => flat[i] ?? reshaped(call, view, withBatches(view, [count])));
  gemm(call, target, first, second, accumulate);
  if (!flat[0]) copy(call.op, out, whole[0]);
}

function isAligned(view: View): boolean {
  return !view.storage.foreign && (view.offset * BYTES[view.dtype]) % 16 === 0;
}

function suitsTensorCores(view: View): boolean {
  const leading = leadingOf(view, false) || leadingOf(view, true);
  return isAligned(view) && leading % 8 === 0 && view.shape.every((extent) => extent >= 16);
}

/**
 * Whether the GEMM should add the bias. cuBLAS's tensor-core kernels add it before they round, while for other shapes it
 * may be added to a product that is already rounded to 16 bits. In float64 an epilogue nearly doubles the time.
 */
function takesBias(out: View, a: View, b: View, bias: View): boolean {
  return (
    out.shape.length === 2 &&
    bias.dtype === out.dtype &&
    out.dtype !== 'float64' &&
    out.shape[1] % 8 === 0 &&
    b.shape[0] % 8 === 0 &&
    isRowMajor(out) &&
    isAligned(bias) &&
    [out, a, b].every(suitsTensorCores)
  );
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
  const fused = addend && !accumulate && writable && takesBias(target, first, second, addend) ? addend : undefined;
  // cuBLAS rounds a product to 16 bits before it adds it to `out`, even on tensor cores, so such sums are made here.
  const sumsApart = out.dtype !== wide && (accumulate || addend !== fused);
  const direct = writable && !sumsApart;
  const product = direct ? target : call.allocate(out.shape, sumsApart ? wide : out.dtype);
  const inPlace = accumulate && direct;

  if (k === 0) {
    if (!inPlace) fill(op, product, 0);
  } else if (out.shape.length === 2) {
    gemm(call, product, first, second, inPlace, fused);
  } else {
    gemmBatches(call, product, first, second, inPlace);
  }

  const addsOld = accumulate && !direct;
  const addsBias = addend && !fused;
  if (addsBias) addInto(op, addsOld ? product : target, product, broadcast(op, 'bias', addend, out.shape));
  if (addsOld) addInto(op, target, product, target);
  else if (!direct && !addsBias) copy(op, target, product);
  if (target !== out) copy(op, out, target);
}

/**
 * The same without a bias, summed over the leading dims along which `out` broadcasts to the product. Those dims join K,
 * so the GEMM makes the sum, in its own precision.
 */
export function multiplyAndSum(call: Launch, out: View, a: View, b: View, accumulate: boolean): void {
  const batches = broadcastShapes(a.shape.slice(0, -2), b.shape.slice(0, -2)) as Shape;
  if (batches.length === 0) {
    multiply(call, out, a, b, accumulate);
    return;
  }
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
