// Elementwise formulas and reductions on views, with no checks: what the general ops and the tape are built on.
import type { Slot } from '../../binding.js';
import { native } from '../runtime/addon.js';
import { codesOf } from '../runtime/enums.js';
import { streamFor } from '../runtime/stream.js';
import { withPlain } from './copy.js';
import { type DType, DTYPE_CODES } from './dtype.js';
import { reduceInto } from './reduction.js';
import { broadcast } from './reshaping.js';
import { scalarSlot, slot, type View } from './view.js';

export type Input = View | number;

/** The code of a formula in native/math/elementwise.h. */
export const formulaOf = (name: string): number => codesOf('Formula', [name])[name];

const ADD = formulaOf('add');

const isScalar = (input: Input) => typeof input === 'number' || (input.size <= 1 && input.dtype !== 'bool');

function inputSlot(op: string, input: Input, out: View): Slot {
  return isScalar(input) ? scalarSlot(input) : slot(broadcast(op, 'an input', input as View, out.shape));
}

/**
 * out = formula(inputs), worked out as suits `dtype`. Inputs broadcast to `out`, and either coincide with it or lie
 * apart. No view has a lazy sign.
 */
export function evaluateInto(op: string, formula: number, dtype: DType, out: View, inputs: readonly Input[]): void {
  if (out.size === 0) return;
  const stream = streamFor(op, out.storage.place);
  let signature = 1 << inputs.length;
  for (let index = 0; index < inputs.length; index++) if (isScalar(inputs[index])) signature |= 1 << index;
  native.elementwise(
    stream,
    formula,
    DTYPE_CODES.get(dtype) as number,
    signature,
    slot(out),
    inputSlot(op, inputs[0], out),
    inputs.length > 1 ? inputSlot(op, inputs[1], out) : undefined,
    inputs.length > 2 ? inputSlot(op, inputs[2], out) : undefined,
  );
}

/** out = a + b, for floats of any dtypes on one device, rounded once. `out` may coincide with either. */
export function addInto(op: string, out: View, a: View, b: View): void {
  if (b.flags !== 0) {
    withPlain(op, b, b.dtype, (plain) => {
      addInto(op, out, a, plain);
    });
    return;
  }
  const isDouble = out.dtype === 'float64' || a.dtype === 'float64' || b.dtype === 'float64';
  evaluateInto(op, ADD, isDouble ? 'float64' : 'float32', out, [a, b]);
}

/**
 * Sums `x`, or its products with a `factor` of its shape and dtype, over the dims along which `out` broadcasts to it.
 * All are floats on one device, with any strides.
 */
export function sumInto(op: string, out: View, x: View, accumulate: boolean, factor?: View): void {
  const added = x.shape.length - out.shape.length;
  const kept = x.shape.map((_, dim) => (dim < added ? 1 : out.shape[dim - added]));
  reduceInto(op, 'sum', broadcast(op, 'out', out, kept), x, accumulate, factor);
}
