import * as ws from 'warpstep';
import { anchorsFor } from '../../examples/detection/anchors.mjs';
import { Batch } from '../../examples/detection/batch.mjs';
import { predict } from '../../examples/detection/predict.mjs';
import { ResNet } from '../../examples/detection/resnet.mjs';
import { RetinaNet } from '../../examples/detection/retinanet.mjs';
import { assertClose } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { encode } from '../reference/boxes.mjs';
import test from '../helpers/test.mjs';

const NARROW = { width: 2, channels: 8, classes: 3 };

function assertState(t, model, count, shapes) {
  const state = model.stateDict();
  t.is(Object.keys(state).length, count);
  t.deepEqual(Object.fromEntries(Object.keys(shapes).map((key) => [key, state[key]?.shape])), shapes);
}

cpuTest("the models have torchvision's keys", (t, device) => {
  assertState(t, new ResNet({ depth: 18, width: 2, classes: 5, device }), 122, {
    'layer2.0.downsample.0.weight': [4, 2, 1, 1],
    'layer4.1.bn2.running_var': [16],
    'fc.weight': [5, 16],
  });
  assertState(t, new ResNet({ depth: 50, width: 2, classes: 5, device }), 320, {
    'layer3.5.conv3.weight': [32, 8, 1, 1],
  });
  assertState(t, new RetinaNet({ depth: 50, ...NARROW, device }), 354, {
    'backbone.body.layer1.0.downsample.1.num_batches_tracked': [],
    'backbone.fpn.inner_blocks.2.0.weight': [8, 64, 1, 1],
    'backbone.fpn.layer_blocks.0.0.bias': [8],
    'backbone.fpn.extra_blocks.p7.weight': [8, 8, 3, 3],
    'head.classification_head.conv.3.0.weight': [8, 8, 3, 3],
    'head.classification_head.cls_logits.bias': [27],
    'head.regression_head.bbox_reg.weight': [36, 8, 3, 3],
  });
});

test("anchors have torchvision's order and rounding", (t) => {
  const anchors = anchorsFor(480, 640);
  const at = (index) => [...anchors.slice(4 * index).subarray(0, 4)];
  t.is(anchors.length / 4, 9 * (60 * 80 + 30 * 40 + 15 * 20 + 8 * 10 + 4 * 5));
  t.deepEqual([0, 4, 9, 9 * 80].map(at), [
    [-23, -11, 23, 11],
    [-20, -20, 20, 20],
    [-15, -11, 31, 11],
    [-23, -3, 23, 19],
  ]);
  t.deepEqual(at(9 * 60 * 80 + 5), [-50, -50, 50, 50], 'half of 101 rounds to even');
  t.deepEqual(at(-1), [512 - 287, 360 - 574, 512 + 287, 360 + 574], 'four rows over 480 pixels are 120 apart');
});

deviceTest(
  "the loss is the mean over images of each one's focal and L1 losses over its positives",
  async (t, device) => {
    const placed = { dtype: 'float64', device };
    const model = new RetinaNet({ depth: 18, ...NARROW, headDepth: 1, ...placed });
    const images = ws.randn([3, 32, 40, 3], { seed: 1, ...placed }).permute([0, 3, 1, 2]);
    const boxes = ws.tensor(
      [
        [
          [0, 0, 30, 30],
          [9, 2, 39, 20],
        ],
        [
          [5, 5, 15, 30],
          [0, 0, 0, 0],
        ],
        [
          [0, 0, 9, 9],
          [0, 0, 9, 9],
        ],
      ],
      placed,
    );
    const classes = ws.tensor(
      [
        [0, 2],
        [1, -1],
        [-1, -1],
      ],
      { dtype: 'int32', device },
    );
    const matches = ws.matchAnchors(ws.tensor(model.anchors(32, 40), placed).reshape([-1, 4]), boxes, classes, {
      classes: 3,
    });

    const levels = model.forward(images);
    const rowsOf = async (tensors, image) =>
      (await Promise.all(tensors.map((all) => all.slice(0, image, image + 1).read()))).flatMap((part) => [...part]);
    let wanted = 0;
    for (let image = 0; image < 3; image++) {
      const outputs = [
        levels.map(({ logits }) => logits),
        levels.map(({ offsets }) => offsets),
        [matches.labels],
        [matches.targets],
      ];
      const [logits, offsets, labels, targets] = await Promise.all(outputs.map((tensors) => rowsOf(tensors, image)));
      const isPositive = (label) => label >= 0 && label < 3;
      let total = 0;
      logits.forEach((logit, at) => {
        const [label, p] = [labels[Math.floor(at / 3)], 1 / (1 + Math.exp(-logit))];
        if (label >= 0) total -= label === at % 3 ? 0.25 * (1 - p) ** 2 * Math.log(p) : 0.75 * p ** 2 * Math.log1p(-p);
      });
      offsets.forEach((offset, at) => (total += isPositive(labels[at >> 2]) ? Math.abs(offset - targets[at]) : 0));
      wanted += total / Math.max(1, labels.filter(isPositive).length) / 3;
    }
    const loss = ws.gradients(model.parameters(), () => model.loss(images, matches));
    assertClose(t, [await loss.item()], [wanted], { rtol: 1e-12 });
  },
);

const sampleOf = (width, height, pixels, objects = []) => ({ width, height, objects, pixels: async () => pixels });

test('a batch pads with the mean colour, and mirrors an image with its boxes', async (t) => {
  const wide = sampleOf(33, 1, new Uint8Array(99).fill(255), [
    { box: [0, 0, 1, 1], label: 0 },
    { box: [1, 0, 2, 1], label: 0 },
  ]);
  const pair = sampleOf(2, 1, Uint8Array.of(0, 51, 255, 255, 0, 0), [{ box: [0, 0, 0.5, 1], label: 4 }]);
  const batch = new Batch(1, [wide, pair], 'float32');
  await batch.load([wide]);
  await batch.load([pair], [true]);
  const images = batch.images();
  t.deepEqual(images.shape, [1, 3, 32, 64]);
  t.deepEqual([...(await batch.labels.read()), ...(await batch.boxes.read())], [4, -1, 1.5, 0, 2, 1, 0, 0, 0, 0]);
  const values = await images.permute([0, 2, 3, 1]).read();
  const wanted = [1, 0, 0, 0, 0.2, 1].map(
    (value, i) => (value - [0.485, 0.456, 0.406][i % 3]) / [0.229, 0.224, 0.225][i % 3],
  );
  assertClose(t, values.subarray(0, 6), wanted);
  t.true(values.subarray(6).every((value) => Math.abs(value) < 0.01));
});

test('predict decodes and clips boxes, and drops faint ones and overlaps within a class', async (t) => {
  const anchors = [
    [0, 0, 8, 8],
    [0, 0, 16, 8],
    [8, 8, 16, 24],
  ];
  const boxes = [
    [2, 2, 12, 10],
    [2, 2, 12, 11],
    [20, 10, 40, 20],
  ];
  const scores = [
    [0.6, 0.3],
    [0.9, 0.04],
    [0.01, 0.5],
  ];
  const model = {
    classes: 2,
    anchors: () => Float32Array.from(anchors.flat()),
    forward: () =>
      anchors.map((anchor, i) => ({
        firstAnchor: i,
        logits: ws.tensor([[scores[i].map((score) => Math.log(score / (1 - score)))]]),
        offsets: ws.tensor([[encode(boxes[i], anchor)]]),
      })),
  };
  const sample = sampleOf(30, 30, new Uint8Array(2700));
  const [detections] = await predict(model, new Batch(1, [sample], 'float32'), [sample]);
  const flat = detections.flatMap(({ label, score, box }) => [label, score, ...box]);
  assertClose(t, flat, [0, 0.9, 2, 2, 12, 11, 1, 0.5, 20, 10, 30, 20, 1, 0.3, 2, 2, 12, 10], { scale: 10 });
});
