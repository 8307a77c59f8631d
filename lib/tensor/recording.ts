// What tensors tell the tape. The tape is built on tensors, so they know it only through this.
import { invalid } from '../runtime/errors.js';
import type { DType } from './dtype.js';
import type { View } from './view.js';

/** The arguments of each kind of view. */
export interface ViewArguments {
  reshape: [shape: readonly number[]];
  permute: [dims: readonly number[]];
  transpose: [dim0: number | undefined, dim1: number | undefined];
  slice: [dim: number, start: number, end: number | undefined, step: number | undefined];
  expand: [shape: readonly number[]];
  view: [dtype: DType];
  conj: [];
  real: [];
  imag: [];
}

export interface Recorder {
  recordView<Op extends keyof ViewArguments>(op: Op, source: View, result: View, args: ViewArguments[Op]): void;
  recordCopy(op: string, source: View, result: View): void;
  /** Throws if the view needs a gradient, which `op` would cut. */
  expectConstant(op: string, name: string, view: View): void;
  /** Throws if the view shares memory with something that needs a gradient. */
  expectUnrecorded(op: string, name: string, view: View): void;
}

/** Set while the forward pass of `gradients` runs. */
export const recording: { active: Recorder | undefined } = { active: undefined };

/** What `detach` has made, and the views of those. */
export const detachedViews = new WeakSet<View>();

export function refuseInGradients(op: string, reason: string): void {
  if (recording.active) throw invalid(op, `not allowed inside gradients: ${reason}`);
}
