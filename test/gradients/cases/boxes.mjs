import * as ws from 'warpstep';

const channelsLast = (x) => x.permute([0, 3, 1, 2]);
const labels = (device) => ws.zeros([1, 2], { dtype: 'int32', device });

export default {
  upsampleNearest2d: [
    { shapes: [[1, 2, 2, 3]], fn: (x) => ws.upsampleNearest2d(x, { size: [4, 6] }) },
    { shapes: [[2, 3, 2, 2]], fn: (x) => ws.upsampleNearest2d(channelsLast(x), { size: [2, 5] }) },
  ],
  matchAnchors: {
    refuses: {
      shapes: [
        [3, 4],
        [1, 2, 4],
      ],
      fn: (anchors, boxes, { device }) => ws.matchAnchors(anchors, boxes, labels(device), { classes: 1 }).targets,
    },
  },
  nms: { constant: { shapes: [[3, 4], [3]], fn: (boxes, scores) => ws.nms(boxes, scores, { iou: 0.5 }) } },
};
