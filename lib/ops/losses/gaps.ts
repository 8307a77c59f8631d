// Rows of logits with gaps between them, which the kernels read where they lie.
import { coincide, overlaps } from '../../tensor/overlap.js';
import { contiguousStrides } from '../../tensor/shape.js';
import { isLaidOut, isPlain, type View } from '../../tensor/view.js';
import type { Classification } from './classification.js';
import type { GradRequest } from './loss.js';

/** Below this, copying rows together for the short-row kernel beats giving each a block. */
const FEWEST_CLASSES_WITH_GAPS = 513;

/** The elements between long rows that are evenly spaced, as in a slice of a padded vocabulary. Otherwise 0. */
export function gapBetweenRows({ logits, dim, classes, inner, strides: working }: Classification): number {
  if (classes < FEWEST_CLASSES_WITH_GAPS || inner > 1 || isPlain(logits)) return 0;
  const strides = working ?? contiguousStrides(logits.shape);
  const nextRow = strides.findIndex((stride, along) => stride === classes && logits.shape[along] > 1);
  const pitch = nextRow < 0 ? 0 : logits.strides[nextRow];
  const padded = strides.map((stride, along) => (along === dim ? 1 : (stride / classes) * pitch));
  return pitch > classes && isLaidOut(logits, padded) ? pitch - classes : 0;
}

/**
 * The request, and the gap between the gradient's rows. The gradient takes the place of `x`, gaps and all, if it was
 * asked to and nothing else that is read lies there.
 */
export function placeGradient(
  x: View,
  gap: number,
  request: GradRequest | undefined,
  reads: (View | number | undefined)[],
): [GradRequest | undefined, number] {
  const isApart = (read: View | number | undefined) => typeof read !== 'object' || !overlaps(read, x);
  const keepsGaps =
    gap > 0 && request?.out && coincide(request.out, x) && [...reads, request.scale, request.upstream].every(isApart);
  return keepsGaps ? [{ ...request, gradInPlace: true }, gap] : [request, 0];
}
