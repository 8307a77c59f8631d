// Which views share memory. Views count as overlapping if the ranges that they span do.
import { BYTES } from './dtype.js';
import { sameShape } from './shape.js';
import { addressOf, isLaidOut, spanOf, type View } from './view.js';

interface Extent {
  /** Ranges in different spaces are apart. */
  space: number;
  begin: number;
  end: number;
}

function extentOf(view: View, byAddress: boolean): Extent {
  const bytes = BYTES[view.dtype];
  const begin = byAddress ? Number(addressOf('fromPointer', view)) : view.offset * bytes;
  return { space: byAddress ? 0 : view.storage.id, begin, end: begin + spanOf(view.shape, view.strides) * bytes };
}

export function overlaps(a: View, b: View): boolean {
  const byAddress = (a.storage.foreign || b.storage.foreign) && a.storage.place === b.storage.place;
  if ((a.storage !== b.storage && !byAddress) || a.size === 0 || b.size === 0) return false;
  const [first, second] = [extentOf(a, byAddress), extentOf(b, byAddress)];
  return first.begin < second.end && second.begin < first.end;
}

/** Whether each element of `a` is the same element of `b`, so that an op may work in place. */
export function coincide(a: View, b: View): boolean {
  return (
    a.storage === b.storage &&
    a.offset === b.offset &&
    a.dtype === b.dtype &&
    a.flags === 0 &&
    sameShape(a.shape, b.shape) &&
    isLaidOut(b, a.strides)
  );
}

/** The indices of two views that overlap, at least one of them among the first `written`. */
export function findOverlap(views: readonly View[], written: number): [number, number] | undefined {
  const byAddress = views.some((view) => view.storage.foreign);
  const extents = views
    .map((view, index) => {
      const { space, begin, end } = extentOf(view, byAddress);
      return { space, begin, end, index };
    })
    .filter(({ begin, end }) => end > begin)
    .sort((a, b) => a.space - b.space || a.begin - b.begin);
  type Indexed = (typeof extents)[number];
  let furthest: Indexed | undefined;
  let furthestWritten: Indexed | undefined;
  for (const extent of extents) {
    const reaches = (earlier: Indexed | undefined, point: number): earlier is Indexed =>
      earlier?.space === extent.space && earlier.end > point;
    const rival = extent.index < written ? furthest : furthestWritten;
    if (reaches(rival, extent.begin)) return [Math.min(rival.index, extent.index), Math.max(rival.index, extent.index)];
    if (!reaches(furthest, extent.end)) furthest = extent;
    if (extent.index < written) furthestWritten = extent;
  }
  return undefined;
}
