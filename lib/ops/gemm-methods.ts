// The ways to run one GEMM, and which of them suits a product.
import { native } from '../runtime/addon.js';
import { CPU } from '../runtime/device.js';
import { addInto } from '../tensor/arithmetic.js';
import { copy } from '../tensor/copy.js';
import { BYTES } from '../tensor/dtype.js';
import { transpose } from '../tensor/reshaping.js';
import { roundUp } from '../tensor/shape.js';
import { optionalSlot, restride, segment, slot, type View } from '../tensor/view.js';
import type { Launch } from './launch.js';

export const MAX_EXTENT = 2 ** 31 - 1;

/**
 * 'plain' is cuBLAS on a GPU. The others are for 16-bit factors: 'small' is native/cuda/matmul/small.cu, which always
 * rounds once, and 'padded' is cuBLAS on copies whose rows are whole packs.
 */
export type Method = 'plain' | 'small' | 'padded';

/** Tensor cores read 16-bit matrices in packs of this many elements. cuBLAS is several times slower without them. */
const PACK = 8;

/** Products are measured in slices of 32 × 32 × 32. Up to these sizes, the small kernel is faster than cuBLAS. */
const SMALL = { slices: 2048, k: 1024 };
/**
 * For rows that are not whole packs: the sizes up to which the small kernel is faster, and from which padding saves more
 * than its copies cost. Without either, a bias takes a pass of its own.
 */
const RAGGED = {
  alone: { small: { slices: 5000, k: 1024 }, padded: { slices: 30_000, extent: 128 } },
  withBias: { small: { slices: 16_000, k: 2048 }, padded: { slices: 16_000, extent: 64 } },
};
/** cuBLAS's float64 epilogue nearly doubles a product's time, which is less than a launch up to this many multiplications. */
const MOST_WORK_FOR_FLOAT64_BIAS = 2 ** 28;

/** The leading dimension of the last two dims, or 0 if they are not laid out that way. */
function leadingOf({ shape, strides, flags }: View, transposed: boolean): number {
  const inner = shape.length - (transposed ? 2 : 1);
  const outer = shape.length - (transposed ? 1 : 2);
  if (flags !== 0 || (strides[inner] !== 1 && shape[inner] !== 1)) return 0;
  if (shape[outer] === 1) return shape[inner];
  return strides[outer] >= shape[inner] && strides[outer] <= MAX_EXTENT ? strides[outer] : 0;
}

export const isRowMajor = (view: View): boolean => leadingOf(view, false) > 0;
export const isMatrices = (view: View): boolean => isRowMajor(view) || leadingOf(view, true) > 0;
const isColumnMajor = (view: View) => !isRowMajor(view) && isMatrices(view);
const startsOnPack = (view: View) => (view.offset * BYTES[view.dtype]) % 16 === 0;

/** Whether each row of a matrix, or each column if it is column-major, is whole packs. */
function hasWholePacks(view: View): boolean {
  const transposed = isColumnMajor(view);
  return startsOnPack(view) && leadingOf(view, transposed) % PACK === 0 && view.shape[transposed ? 0 : 1] % PACK === 0;
}

function suitsTensorCores(view: View): boolean {
  return hasWholePacks(view) && !view.storage.foreign && view.shape[0] >= 16 && view.shape[1] >= 16;
}

/** It depends on shapes and layouts alone, so that the same call always rounds the same way. */
export function methodFor(out: View, a: View, b: View, hasBias: boolean): Method {
  if (BYTES[a.dtype] !== 2) return 'plain';
  const { shape, size } = out;
  const m = shape[shape.length - 2];
  const n = shape[shape.length - 1];
  const k = a.shape[a.shape.length - 1];
  const slices = (size / (m * n)) * Math.ceil(m / 32) * Math.ceil(n / 32) * Math.ceil(k / 32);
  if (slices <= SMALL.slices && k <= SMALL.k) return 'small';
  if (shape.length > 2 || (hasWholePacks(out) && hasWholePacks(a) && hasWholePacks(b))) return 'plain';
  const { small, padded } = hasBias ? RAGGED.withBias : RAGGED.alone;
  if (slices <= small.slices && k <= small.k) return 'small';
  return slices > padded.slices && Math.min(m, n, k) >= padded.extent && a.storage.place !== CPU ? 'padded' : 'plain';
}

/**
 * Whether the GEMM should add the bias. cuBLAS's tensor-core kernels add it before they round, while for other shapes it
 * may be added to a product that is already rounded to 16 bits.
 */
export function takesBias(method: Method, out: View, a: View, b: View, bias: View): boolean {
  if (out.shape.length > 2 || bias.dtype !== out.dtype || !isRowMajor(out)) return false;
  if (method !== 'plain') return method === 'small' || BYTES[bias.dtype] === 2;
  const k = b.shape[0];
  if (a.dtype === 'float64' && out.size * k > MOST_WORK_FOR_FLOAT64_BIAS) return false;
  if (BYTES[a.dtype] > 2) return Math.min(out.shape[0], out.shape[1], k) > 1;
  return k % PACK === 0 && startsOnPack(bias) && !bias.storage.foreign && [out, a, b].every(suitsTensorCores);
}

/** One launch. The views are matrices, or batches of them along dim 0. */
export function gemm(
  call: Launch,
  method: Method,
  out: View,
  a: View,
  b: View,
  accumulate: boolean,
  bias?: View,
): void {
  if (!isRowMajor(out)) {
    gemm(call, method, transpose(out), transpose(b), transpose(a), accumulate);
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
    method === 'small',
  );
}

/** `gemm` for two matrices, through copies of those operands that are not whole packs. */
export function gemmPadded(call: Launch, out: View, a: View, b: View, accumulate: boolean, bias?: View): void {
  if (!isRowMajor(out)) {
    gemmPadded(call, transpose(out), transpose(b), transpose(a), accumulate);
    return;
  }
  const m = roundUp(out.shape[0], isRowMajor(a) ? 1 : PACK);
  const n = roundUp(out.shape[1], PACK);
  const k = roundUp(b.shape[0], bias || isRowMajor(a) || !isRowMajor(b) ? PACK : 1);
  const fits = (view: View, size: number) => view.size === size && suitsTensorCores(view);
  const pairs: View[] = [];
  const padded = (view: View, rows: number, columns: number): View => {
    if (fits(view, rows * columns)) return view;
    if (!isRowMajor(view)) return transpose(padded(transpose(view), columns, rows));
    const whole = call.allocate([rows, columns], view.dtype);
    pairs.push(view, whole);
    return whole;
  };
  const first = padded(a, m, k);
  const second = padded(b, k, n);
  const addend = bias && padded(segment(bias, 0, [1, bias.size]), 1, n);
  native.padMatrices(call.stream, ...pairs.map(slot));
  if (fits(out, m * n)) {
    gemm(call, 'plain', out, first, second, accumulate, addend);
    return;
  }
  const whole = call.allocate([m, n], out.dtype);
  gemm(call, 'plain', whole, first, second, false, addend);
  const product = restride(whole, out.shape, whole.strides);
  if (accumulate) addInto(call.op, out, product, out);
  else copy(call.op, out, product);
}
