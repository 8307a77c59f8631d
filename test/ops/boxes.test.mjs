import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertRejects, assertSame } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { AWKWARD_LAYOUTS, makeTensor, readValues } from '../helpers/tensors.mjs';
import * as reference from '../reference/boxes.mjs';

const roundingOf = (dtype) => (dtype === 'float64' ? undefined : Math.fround);

/** Corners are multiples of `step`, so that a coarse step makes many IoUs equal. */
function randomBoxes(random, count, { field = 100, largest = 40, step = 1 / 64 } = {}) {
  const draw = (low, high) => Math.round(random.uniform(low, high) / step) * step;
  return Array.from({ length: count }, () => {
    const [x, y] = [draw(0, field), draw(0, field)];
    return [x, y, x + draw(largest / 4, largest), y + draw(largest / 4, largest)];
  });
}

function gridAnchors(cells) {
  return Array.from({ length: cells * cells }, (_, cell) => {
    const [x, y] = [8 * (cell % cells), 8 * Math.floor(cell / cells)];
    return [8, 12, 20].map((half) => [x - half, y - half, x + half, y + half]);
  }).flat();
}

function match(device, anchors, boxes, labels, options, { dtype = 'float32', layout = () => ({}) } = {}) {
  const make = (values, shape, type) => makeTensor(values.flat(2), { shape, dtype: type, device, ...layout(shape) });
  const padded = [labels.length, labels[0]?.length ?? 0];
  const tensors = [make(anchors, [anchors.length, 4], dtype), make(boxes, [...padded, 4], dtype)];
  return ws.matchAnchors(...tensors, make(labels, padded, 'int32'), options);
}

async function assertMatches(t, device, anchors, boxes, labels, options, format = {}) {
  const got = match(device, anchors, boxes, labels, options, format);
  const dtype = format.dtype === 'float64' ? 'float64' : 'float32';
  const wanted = boxes.map((own, i) => reference.matchAnchors(anchors, own, labels[i], options, roundingOf(dtype)));
  t.deepEqual([got.labels.dtype, got.labels.shape], ['int32', [boxes.length, anchors.length]]);
  t.deepEqual([got.targets.dtype, got.targets.shape], [dtype, [boxes.length, anchors.length, 4]]);
  const all = (key) => wanted.flatMap((image) => image[key]);
  assertSame(t, await readValues(got.labels), all('labels'));
  assertClose(t, await readValues(got.targets), all('targets'), { dtype, scale: 1 });
}

deviceTest('matchAnchors: positive, ignored and background anchors, and their targets', async (t, device) => {
  // IoUs of 0.8, 0.5, 0.45, 0.4, 0.39 and 0.
  const anchors = [80, 50, 45, 40, 39].map((width) => [0, 0, width, 10]).concat([[0, 10, 100, 20]]);
  const { labels, targets } = match(device, anchors, [[[0, 0, 100, 10]]], [[2]], { classes: 3 });
  t.deepEqual(await readValues(labels), [2, 2, -1, -1, 3, 3]);
  assertClose(t, await readValues(targets), [0.125, 0, Math.log(1.25), 0, 0.5, 0, Math.LN2, 0, ...Array(16).fill(0)]);
});

deviceTest(
  "matchAnchors: a box's best anchors are positive, and take the box that they overlap most",
  async (t, device) => {
    const anchors = [0, 10, 20, 30].map((x) => [x, 0, x + 10, 10]);
    // The first box ties on anchors 0 and 1. Anchor 1 overlaps the second more, whose own best is anchor 2.
    const boxes = [
      [9, 0, 11, 10],
      [17, 0, 26, 10],
    ];
    t.deepEqual(await readValues(match(device, anchors, [boxes], [[0, 1]], { classes: 2 }).labels), [0, 1, 1, 2]);
    const twins = [anchors[3], anchors[3]];
    t.deepEqual(await readValues(match(device, anchors, [twins], [[1, 0]], { classes: 2 }).labels), [2, 2, 2, 1]);
  },
);

deviceTest(
  'matchAnchors: padding, and boxes that overlap nothing, leave every anchor background',
  async (t, device) => {
    const anchors = gridAnchors(4);
    const useless = [
      [5, 5, 5, 9],
      [9, 9, 5, 5],
      [9, 5, 5, 9],
      [900, 0, 910, 9],
      [0, 0, NaN, 9],
      [0, 0, Infinity, 9],
    ];
    for (const [boxes, labels] of [
      [[], []],
      [[anchors[0]], [-1]],
      [useless, useless.map(() => 1)],
    ]) {
      const got = match(device, anchors, [boxes], [labels], { classes: 2 });
      assertSame(t, await readValues(got.labels), Array(anchors.length).fill(2));
      assertSame(t, await readValues(got.targets), Array(4 * anchors.length).fill(0));
    }
    t.deepEqual(match(device, anchors, [], [], { classes: 2 }).targets.shape, [0, anchors.length, 4]);
    t.deepEqual(match(device, [], [useless], [useless.map(() => 1)], { classes: 2 }).labels.shape, [1, 0]);
  },
);

for (const dtype of ['float32', 'float64']) {
  deviceTest(`matchAnchors equals the reference in ${dtype}`, async (t, device) => {
    const random = new Random(3);
    for (const [cells, count, step, thresholds] of [
      [1, 1, 1],
      [13, 33, 4],
      [14, 70, 1 / 64, { positiveIoU: 0.7, negativeIoU: 0.3 }],
      [5, 300, 2],
    ]) {
      const boxes = [0, 1, 2].map(() => randomBoxes(random, count, { step }));
      const labels = boxes.map(() => random.integers(count, -1, 5));
      await assertMatches(t, device, gridAnchors(cells), boxes, labels, { classes: 5, ...thresholds }, { dtype });
    }
  });
}

deviceTest('matchAnchors takes any layout, and 16-bit boxes', async (t, device) => {
  const random = new Random(4);
  const boxes = [0, 1].map(() => randomBoxes(random, 5, { field: 30, step: 1 }));
  const labels = boxes.map(() => random.integers(5, 0, 3));
  for (const format of [...Object.values(AWKWARD_LAYOUTS).map((layout) => ({ layout })), { dtype: 'bfloat16' }])
    await assertMatches(t, device, gridAnchors(5), boxes, labels, { classes: 3 }, format);
});

deviceTest('matchAnchors and nms follow new boxes in each replay of a graph', async (t, device) => {
  const [random, anchors, labels] = [new Random(5), gridAnchors(6), [0, 1, 0, 1, 0, 1]];
  const grid = ws.tensor(anchors, { device });
  const boxes = ws.zeros([1, 6, 4], { device });
  const [classes, scores] = [ws.tensor([labels], { dtype: 'int64', device }), ws.zeros([6], { device })];
  const run = () => [
    ws.matchAnchors(grid, boxes, classes, { classes: 2 }).labels,
    ws.nms(boxes.reshape([6, 4]), scores, { iou: 0.1 }),
  ];
  const graph = ws.Graph.capture(run, device);
  for (const largest of [30, 8]) {
    const drawn = randomBoxes(random, 6, { field: 30, largest });
    boxes.write(drawn.flat());
    graph.replay();
    const wanted = reference.matchAnchors(anchors, drawn, labels, { classes: 2 }, Math.fround);
    assertSame(t, await readValues(graph.result[0]), wanted.labels);
    assertSame(t, await readValues(graph.result[1]), reference.nms(drawn, Array(6).fill(0), { iou: 0.1 }, Math.fround));
  }
  graph.dispose();
});

deviceTest('matchAnchors reports a label past the classes at the next read', async (t, device) => {
  const box = [0, 0, 8, 8];
  const { labels } = match(device, [box], [[box], [box]], [[0], [3]], { classes: 3 });
  await assertRejects(t, labels.read(), 'ERR_INVALID_LABEL', /matchAnchors: .* below 3 .* got 3 in image 1/);
  t.deepEqual(await readValues(labels), [0, 3]);
});

function suppress(device, boxes, scores, { iou, labels }, { dtype = 'float32', layout = () => ({}) } = {}) {
  const make = (values, shape, type) => makeTensor(values, { shape, dtype: type, device, ...layout(shape) });
  const count = boxes.length;
  const options = { iou, labels: labels && make(labels, [count], 'int64') };
  return readValues(ws.nms(make(boxes.flat(), [count, 4], dtype), make(scores, [count], dtype), options));
}

deviceTest(
  'nms: a dropped box suppresses nothing, labels part boxes, and the threshold itself is kept',
  async (t, device) => {
    // Neighbours have an IoU of 0.5, and the ends one of 0.2.
    const boxes = [0, 2, 4].map((x) => [x, 0, x + 6, 1]);
    t.deepEqual(await suppress(device, boxes, [3, 2, 1], { iou: 0.4 }), [1, 0, 1]);
    t.deepEqual(await suppress(device, boxes, [2, 3, 1], { iou: 0.4 }), [0, 1, 0]);
    t.deepEqual(await suppress(device, boxes, [2, 3, 1], { iou: 0.4, labels: [7, -1, -1] }), [1, 1, 0]);
    t.deepEqual(await suppress(device, boxes, [2, 3, 1], { iou: 0.5 }), [1, 1, 1]);
    t.deepEqual(await suppress(device, [], [], { iou: 0.5 }), []);
  },
);

deviceTest('nms: the first of equal scores wins, NaN wins over all, and boxes of no area stay', async (t, device) => {
  const same = Array(4).fill([0, 0, 5, 5]);
  t.deepEqual(await suppress(device, same, [-1, -0, 0, -Infinity], { iou: 0.5 }), [0, 1, 0, 0]);
  t.deepEqual(await suppress(device, same, [-3, -2, -1, -4], { iou: 0.5 }), [0, 0, 1, 0]);
  t.deepEqual(await suppress(device, same, [Infinity, NaN, NaN, 1], { iou: 0.5 }), [0, 1, 0, 0]);
  const odd = [same[0], [1, 1, 1, 1], [1, 1, 1, 1], [4, 4, 1, 1], [0, 0, NaN, 5]];
  t.deepEqual(await suppress(device, odd, [5, 4, 3, 2, 1], { iou: 0 }), [1, 1, 1, 1, 1]);
});

deviceTest('nms keeps every other box of a chain that runs through several chunks', async (t, device) => {
  const boxes = Array.from({ length: 2101 }, (_, i) => [2 * i, 0, 2 * i + 6, 1]);
  const scores = [...boxes.keys()];
  assertSame(
    t,
    await suppress(device, boxes, scores, { iou: 0.4 }),
    scores.map((i) => 1 - (i % 2)),
  );
});

deviceTest('nms equals the reference, up to tens of thousands of boxes', async (t, device) => {
  const random = new Random(6);
  const cases = [
    ...[1, 31, 33, 257, 1024, 1025].map((count) => ({ count })),
    ...Object.values(AWKWARD_LAYOUTS).map((layout) => ({ count: 50, classes: 2, layout })),
    { count: 2049, dtype: 'float64', classes: 3 },
    { count: 300, dtype: 'float16' },
    { count: 30_001, classes: 2, iou: 0.3 },
  ];
  for (const { count, classes, iou = 0.5, ...format } of cases) {
    const boxes = randomBoxes(random, count, { step: 1 / 4 });
    const scores = random.integers(count, -500, 500);
    const options = { iou, labels: classes && random.integers(count, 0, classes) };
    const wanted = reference.nms(boxes, scores, options, roundingOf(format.dtype));
    assertSame(t, await suppress(device, boxes, scores, options, format), wanted, `${count} boxes`);
  }
});

cpuTest('matchAnchors and nms name a bad argument', (t, device) => {
  const of = (shape, dtype) => ws.zeros(shape, { dtype, device });
  const [anchors, boxes, labels] = [of([5, 4]), of([2, 3, 4]), of([2, 3], 'int32')];
  const matching = (options) => () => ws.matchAnchors(anchors, boxes, labels, options);
  assertInvalid(
    t,
    () => ws.matchAnchors(anchors, anchors, labels, { classes: 1 }),
    /boxes.*\[images, boxes, 4\].*5, 4/,
  );
  assertInvalid(t, () => ws.matchAnchors(anchors, boxes, of([2, 3]), { classes: 1 }), /dtype of labels/);
  assertInvalid(t, matching(undefined), /classes/);
  assertInvalid(t, matching({ classes: 1, positiveIoU: 0 }), /positiveIoU .* above 0/);
  assertInvalid(t, matching({ classes: 1, negativeIoU: 0.6 }), /negativeIoU .* at most positiveIoU, 0.5, got 0.6/);
  assertInvalid(t, () => ws.nms(anchors, of([4]), { iou: 0.5 }), /shape of scores/);
  assertInvalid(t, () => ws.nms(anchors, of([5]), { iou: 50 }), /iou .* 0 to 1, got 50/);
  const many = 2 ** 20 + 1;
  assertInvalid(t, () => ws.nms(of([4]).expand([many, 4]), of([1]).expand([many]), { iou: 0.5 }), /number of boxes/);
});
