// Lets an optimizer start on gradients while the backward pass still runs.
import type { View } from '../tensor/view.js';

/** Told, in stream order, that the last write to a gradient has been queued. */
export type GradientObserver = (grad: View) => void;

/** By the view of a parameter's `grad`. */
export const gradientObservers = new WeakMap<View, GradientObserver>();

export function announceComplete(grad: View): void {
  gradientObservers.get(grad)?.(grad);
}
