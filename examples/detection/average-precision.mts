// AP50 as Pascal VOC has scored it since 2010: the area under the precision-recall curve, interpolated at all points.
import { iou, type LabelledBox } from './dataset.mjs';
import type { Detection } from './predict.mjs';

const MATCHING_IOU = 0.5;

/** For each detection of a class, best first, whether it is right. Those of difficult objects are left out. */
function verdictsOf(detections: Detection[][], truths: LabelledBox[][], label: number): boolean[] {
  const ranked = detections
    .flatMap((found, image) => found.filter((one) => one.label === label).map((one) => ({ ...one, image })))
    .sort((a, b) => b.score - a.score);
  const claimed = new Set<LabelledBox>();
  return ranked.flatMap(({ box, image }) => {
    const objects = truths[image].filter((object) => object.label === label);
    const overlaps = objects.map((object) => iou(object.box, box));
    const best = Math.max(...overlaps);
    if (!(best >= MATCHING_IOU)) return [false];
    const object = objects[overlaps.indexOf(best)];
    if (object.difficult) return [];
    const isFirst = !claimed.has(object);
    claimed.add(object);
    return [isFirst];
  });
}

/** Each class's AP50, or undefined for a class that has no object to find. Both lists go by image. */
export function averagePrecisions(
  detections: Detection[][],
  truths: LabelledBox[][],
  classes: number,
): (number | undefined)[] {
  return Array.from({ length: classes }, (_, label) => {
    const wanted = truths.flat().filter((object) => object.label === label && !object.difficult).length;
    if (wanted === 0) return undefined;
    const verdicts = verdictsOf(detections, truths, label);
    // From the worst detection up, so that each hit counts the best precision at its recall or a higher one.
    let [hits, precision, area] = [verdicts.filter(Boolean).length, 0, 0];
    for (let rank = verdicts.length; rank > 0; rank--) {
      if (!verdicts[rank - 1]) continue;
      precision = Math.max(precision, hits-- / rank);
      area += precision;
    }
    return area / wanted;
  });
}

/** Over the classes that have one. */
export function meanOf(precisions: (number | undefined)[]): number {
  const known = precisions.filter((precision) => precision !== undefined);
  return known.reduce((total, precision) => total + precision, 0) / known.length;
}
