// Boxes are [x1, y1, x2, y2]. `round` is applied after each operation: Math.fround for float32, since ties between IoUs
// and with thresholds depend on it.
const exact = (x) => x;

export function iou(a, b, round = exact) {
  const area = (x1, y1, x2, y2) => round(Math.max(0, round(x2 - x1)) * Math.max(0, round(y2 - y1)));
  const shared = area(Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3]));
  return shared > 0 ? round(shared / round(round(area(...a) + area(...b)) - shared)) || 0 : 0;
}

export function encode(box, anchor) {
  const [b, a] = [box, anchor].map(([x1, y1, x2, y2]) => ({
    x: (x1 + x2) / 2,
    y: (y1 + y2) / 2,
    w: x2 - x1,
    h: y2 - y1,
  }));
  return [(b.x - a.x) / a.w, (b.y - a.y) / a.h, Math.log(b.w / a.w), Math.log(b.h / a.h)];
}

/** One image's { labels, targets }, from the whole matrix of IoUs. */
export function matchAnchors(anchors, boxes, labels, { classes, positiveIoU = 0.5, negativeIoU = 0.4 }, round = exact) {
  const matrix = boxes.map((box, i) => anchors.map((anchor) => (labels[i] < 0 ? 0 : iou(box, anchor, round))));
  const bestOfBox = matrix.map((row) => row.reduce((a, b) => Math.max(a, b), 0));
  const matches = anchors.map((anchor, at) => {
    const column = matrix.map((row) => row[at]);
    const best = Math.max(0, ...column);
    const box = column.indexOf(best);
    if (best >= round(positiveIoU) || column.some((value, i) => value > 0 && value === bestOfBox[i]))
      return { label: labels[box], target: encode(boxes[box], anchor) };
    return { label: best < round(negativeIoU) ? classes : -1, target: [0, 0, 0, 0] };
  });
  return { labels: matches.map(({ label }) => label), targets: matches.flatMap(({ target }) => target) };
}

/** 1 for each box that is kept, and 0 for the others. */
export function nms(boxes, scores, { iou: threshold, labels }, round = exact) {
  const nanFirst = (a, b) => Number.isNaN(scores[b]) - Number.isNaN(scores[a]);
  const order = [...boxes.keys()].sort((a, b) => nanFirst(a, b) || scores[b] - scores[a] || a - b);
  const kept = [];
  const flags = boxes.map(() => 0);
  for (const i of order) {
    if (kept.some((j) => labels?.[i] === labels?.[j] && iou(boxes[i], boxes[j], round) > round(threshold))) continue;
    kept.push(i);
    flags[i] = 1;
  }
  return flags;
}
