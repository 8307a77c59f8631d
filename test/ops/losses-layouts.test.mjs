// The class dim, soft targets and the other options that the focal losses and cross entropy share.
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertRejects, assertSame } from '../helpers/assertions.mjs';
import { checkClassLoss, CLASS_LOSSES } from '../helpers/class-loss-cases.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { focalTolerance } from '../helpers/focal-cases.mjs';
import { nativeCallsOf } from '../helpers/native-calls.mjs';
import { Random } from '../helpers/random.mjs';
import { GAP_VALUE, makeTensor } from '../helpers/tensors.mjs';
import { castValue, FLOAT_DTYPES } from '../reference/cast.mjs';

/** The `turn`-th of a cycle of settings, whose periods are coprime. */
function variation(kind, turn, { soft } = {}) {
  const reduction = ['mean', 'none', 'sum'][turn % 3];
  const own =
    kind === 'crossEntropy'
      ? { labelSmoothing: [0, 0.1][turn % 2] }
      : { gamma: [2, 1.5, 2, 0, 2][turn % 5], alpha: [0.25, null][turn % 2] };
  if (kind === 'softmax' && turn % 13 === 4) own.input = 'probabilities';
  return {
    soft,
    weighted: turn % 7 < 3,
    perLoss: turn % 11 < 6,
    perSample: reduction === 'mean' && turn % 4 === 2,
    inPlace: turn % 17 < 5,
    options: { ...own, reduction, ...(!soft && { ignoreIndex: [1, 2000][turn % 2] }) },
  };
}

/** [classes, inner]: whole strips and ragged ones, several tiles, teams within and across warps, and past the last. */
const PLANES = [
  [1, 5],
  [3, 600],
  [19, 7],
  [32, 4],
  [33, 132],
  [150, 9],
  [150, 20],
  [1024, 4],
  [1025, 3],
];

for (const [kind, { loss: lossOf, withGrad, reference }] of Object.entries(CLASS_LOSSES)) {
  const op = kind === 'crossEntropy' ? kind : `${kind}FocalLoss`;

  for (const [shift, dtype] of FLOAT_DTYPES.entries()) {
    deviceTest(`${kind} ${dtype}: classes in planes`, async (t, device) => {
      let turn = shift;
      for (const [classes, inner] of PLANES) {
        await checkClassLoss(t, kind, device, { classes, inner, dtype });
        await checkClassLoss(t, kind, device, { classes, inner, dtype, ...variation(kind, turn++) });
      }
      await checkClassLoss(t, kind, device, { classes: 5, inner: 8, dtype, offset: 1, ...variation(kind, 1) });
    });

    deviceTest(`${kind} ${dtype}: channels-last and padded rows`, async (t, device) => {
      let turn = shift;
      for (const [classes, inner, padding] of [
        [3, 90],
        [10, 40],
        [80, 9],
        [91, 9],
        [9, 4, 7],
        [513, 2, 15],
        [1500, 2, 8],
        [1501, 2, 3],
      ]) {
        for (const settings of [{ perSample: true }, { inPlace: true }, variation(kind, turn++)])
          await checkClassLoss(t, kind, device, { classes, inner, padding, layout: 'rows', dtype, ...settings });
      }
    });

    deviceTest(`${kind} ${dtype}: soft targets`, async (t, device) => {
      let turn = shift;
      for (const layout of ['rows', 'planes']) {
        for (const [classes, inner] of [
          [1, 3],
          [3, 301],
          [20, 4],
          [100, 3],
          [1030, 2],
          [4200, 1],
        ]) {
          const soft = [dtype, 'float32', 'float16'][turn % 3];
          const offset = turn % 4 === 3 ? 1 : undefined;
          await checkClassLoss(t, kind, device, {
            classes,
            inner,
            layout,
            dtype,
            offset,
            ...variation(kind, turn++, { soft }),
          });
        }
      }
    });
  }

  deviceTest(`${kind}: no layout that a model makes is copied`, (t, device) => {
    const [shape, labels] = [[2, 600, 2, 3], ws.zeros([2, 2, 3], { dtype: 'uint8', device })];
    const channelsLast = (width) => ws.zeros([2, 2, 3, width], { device }).slice(3, 0, 600).permute([0, 3, 1, 2]);
    for (const logits of [ws.zeros(shape, { device }), channelsLast(600), channelsLast(640)]) {
      for (const out of [undefined, logits])
        t.false(nativeCallsOf(() => withGrad(logits, labels, { dim: 1, out })).includes('copy'));
    }
  });

  deviceTest(`${kind}: any dim of any permutation gives the values of plain rows`, async (t, device) => {
    const values = new Random().values(24);
    for (const order of [
      [0, 1, 2],
      [2, 0, 1],
      [1, 2, 0],
      [2, 1, 0],
    ]) {
      const logits = makeTensor(values, { shape: [2, 3, 4], dtype: 'float64', device, order });
      for (const dim of [0, 1, -1]) {
        const classesLast = [0, 1, 2].toSpliced(dim, 1).concat((dim + 3) % 3);
        const rows = logits.permute(classesLast);
        const classes = rows.shape[2];
        const labels = new Random().integers(24 / classes, -1, classes);
        const targets = ws.tensor(Int32Array.from(labels), { shape: rows.shape.slice(0, 2), device });
        const normalizer = dim === 0 ? 3 : [2, 5];
        const expected = reference(await rows.read(), labels, classes, { normalizer }).grad;
        const { grad } = withGrad(logits, targets, { dim, normalizer: ws.tensor(normalizer, { device }) });
        assertClose(
          t,
          await grad.permute(classesLast).read(),
          expected,
          focalTolerance('float64', { range: 8, terms: 4 }),
        );
        t.true(withGrad(rows, targets).grad.isContiguous);
      }
    }
    const [none, noLabels] = [ws.zeros([2, 3, 0], { device }), ws.zeros([2, 0], { dtype: 'int32', device })];
    for (const labels of [noLabels, none]) t.is(await withGrad(none, labels, { dim: 1 }).loss.item(), 0);
  });

  deviceTest(`${kind}: uint8 labels [0, 255] with ignoreIndex 255 ignore the second row`, async (t, device) => {
    const labels = ws.tensor(Uint8Array.of(0, 255), { device });
    const expected = reference([1, 2, 0, 0], [0, -1], 2);
    for (const [dim, logits] of [
      [
        1,
        [
          [1, 2],
          [NaN, Infinity],
        ],
      ],
      [
        0,
        [
          [1, NaN],
          [2, Infinity],
        ],
      ],
    ]) {
      const { loss, grad } = withGrad(ws.tensor(logits, { device }), labels, { ignoreIndex: 255, dim });
      const tolerance = focalTolerance('float32', { range: 2, terms: 2 });
      assertClose(t, await loss.read(), expected.loss, tolerance);
      assertClose(t, await grad.transpose(dim, 1).read(), expected.grad, tolerance);
    }
  });

  deviceTest(`${kind}: one-hot targets give what labels do, for masked and confident rows too`, async (t, device) => {
    const values = [17, 0, -3, -Infinity, 1, 2, -Infinity, 1, 2, 1000, 0, -1000];
    const [labels, oneHot] = [
      [0, 1, 0, 2],
      [1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 1],
    ];
    const expected = reference(values, labels, 3, { reduction: 'none' });
    const tolerance = focalTolerance('float32', { range: 20, terms: 3 });
    const logits = ws.tensor(values, { shape: [4, 3], device });
    const planes = logits.transpose().to().transpose();
    const targets = ['float32', 'bool'].map((dtype) => [logits, ws.tensor(oneHot, { shape: [4, 3], dtype, device })]);
    for (const pair of [...targets, [planes, ws.tensor(Int32Array.from(labels), { device })]]) {
      const { loss, grad } = withGrad(...pair, { reduction: 'none', dim: 1 });
      assertClose(t, await loss.read(), expected.loss, tolerance);
      assertClose(t, await grad.read(), expected.grad, tolerance);
    }
  });

  deviceTest(`${kind}: the mean of many huge losses is finite`, async (t, device) => {
    for (const [dtype, size] of [
      ['float32', 1e38],
      ['bfloat16', 1e38],
      ['float64', 2 ** 1022],
    ]) {
      for (const [classes, dim] of [
        [3, 1],
        [16, 1],
        [91, 1],
        [1100, 1],
        [19, 0],
      ]) {
        const rows = classes > 1000 ? 20 : 300;
        const huge = castValue(size, dtype);
        // Softmax loses by its label's logit, and sigmoid by all the others.
        const row =
          kind === 'sigmoid' ? [-huge, ...Array(classes - 1).fill(huge)] : [-huge, ...Array(classes - 1).fill(0)];
        const logits = ws
          .tensor(Float64Array.from(row), { dtype, device })
          .expand([rows, classes])
          .transpose(dim, 1)
          .to();
        const oneHot = ws
          .tensor(
            row.map((_, column) => Number(column === 0)),
            { device },
          )
          .expand([rows, classes])
          .transpose(dim, 1);
        const options = {
          dim,
          ...(kind !== 'crossEntropy' && { alpha: null }),
          ...(kind === 'sigmoid' && { normalizer: rows * classes }),
        };
        for (const labels of [ws.zeros([rows], { dtype: 'int32', device }), oneHot]) {
          const { loss } = withGrad(logits, labels, options);
          const tolerance = focalTolerance(loss.dtype, { range: 0, terms: logits.size });
          assertClose(t, await loss.read(), [huge], { ...tolerance, label: `${dtype} × ${classes}` });
        }
      }
    }
  });

  deviceTest(`${kind}: bad labels name the op that was called, each time`, async (t, device) => {
    const [logits, labels] = [ws.zeros([40, 20, 20], { device }), ws.full([40, 20], 21, { dtype: 'int16', device })];
    for (const dim of [1, 2, 2]) {
      await assertRejects(
        t,
        lossOf(logits, labels, { dim }).read(),
        'ERR_INVALID_LABEL',
        new RegExp(`^${op}: .*got 21`),
      );
      const { grad } = withGrad(logits, labels, { dim, reduction: 'none' });
      await assertRejects(t, grad.read(), 'ERR_INVALID_LABEL', new RegExp(`^${op}WithGrad: .*got 21`));
      assertSame(t, await grad.read(), Array(grad.size).fill(0));
    }
  });

  deviceTest(`${kind}: bad options are named`, (t, device) => {
    const [logits, labels] = [ws.zeros([2, 3, 4], { device }), ws.zeros([2, 4], { dtype: 'int32', device })];
    assertInvalid(t, () => lossOf(logits, labels, { dim: 3 }), /dim to be one of the tensor's 3 dims, got 3/);
    assertInvalid(t, () => lossOf(logits, labels), /shape of labels to be \[2, 3\], got \[2, 4\]/);
    assertInvalid(t, () => lossOf(logits, labels, { dim: 1, ignoreIndex: 0.5 }), /ignoreIndex to be an integer/);
    assertInvalid(t, () => lossOf(logits, logits, { ignoreIndex: 1 }), /no ignoreIndex with soft targets, got 1/);
    assertInvalid(
      t,
      () => lossOf(logits, logits, { weight: ws.zeros([5], { device }) }),
      /shape of weight to be \[4\],/,
    );
    assertInvalid(
      t,
      () => lossOf(logits, logits, { normalizer: ws.zeros([3], { device }) }),
      /normalizer .*shape \[2\]/,
    );
    assertInvalid(t, () => lossOf(logits, logits, {}, 1), /at most 3 arguments/);
  });
}

deviceTest('soft targets take ties for the top, and an infinite or NaN logit spoils its own row', async (t, device) => {
  for (const classes of [3, 11]) {
    const row = (...first) => [...first, ...Array(classes - first.length).fill(-1)];
    const values = [row(2, 2), row(), row(Infinity), row(1, NaN)].flat();
    const targets = Array(4)
      .fill([0.5, 0.25, 0.25, ...Array(classes - 3).fill(0)])
      .flat();
    const pair = [values, targets].map((data) => ws.tensor(data, { shape: [4, classes], device }));
    for (const gamma of [0, 2]) {
      const expected = CLASS_LOSSES.softmax.reference(values, targets, classes, {
        gamma,
        soft: true,
        reduction: 'sum',
      });
      const { grad } = ws.softmaxFocalLossWithGrad(...pair, { gamma, reduction: 'sum' });
      const tolerance = { ...focalTolerance('float32', { gamma, range: 3, terms: classes }), scale: expected.scale };
      assertClose(t, await grad.read(), expected.grad.fill(NaN, 2 * classes), tolerance);
    }
  }
});

deviceTest('a gradient in place of padded rows leaves the padding alone', async (t, device) => {
  for (const { withGrad } of Object.values(CLASS_LOSSES)) {
    const padded = ws.full([3, 640], GAP_VALUE, { device });
    const logits = padded.slice(1, 0, 601);
    withGrad(logits, ws.zeros([3], { dtype: 'int32', device }), { out: logits });
    assertSame(t, await padded.slice(1, 601).read(), Array(3 * 39).fill(GAP_VALUE));
  }
});

deviceTest('zero logits against the soft label [0.75, 0.25] have the gradient [-0.25, 0.25]', async (t, device) => {
  const [logits, labels] = [ws.zeros([1, 2], { device }), ws.tensor([[0.75, 0.25]], { device })];
  assertClose(t, await ws.softmaxFocalLossWithGrad(logits, labels, { gamma: 0, alpha: 1 }).grad.read(), [-0.25, 0.25]);
  assertClose(
    t,
    await ws.sigmoidFocalLossWithGrad(logits, labels, { gamma: 0, alpha: null }).grad.read(),
    [-0.25, 0.25],
  );
});

deviceTest("crossEntropy's mean is over the rows that count, and 0 without any", async (t, device) => {
  const logits = ws.tensor(
    [
      [1, 2, 3],
      [4, 5, 6],
    ],
    { device },
  );
  const lossOf = (labels, options) =>
    ws.crossEntropy(logits, ws.tensor(labels, { dtype: 'int64', device }), options).read();
  assertClose(t, await lossOf([0, -100]), [2.408], { atol: 5e-4 });
  assertSame(t, await lossOf([-100, -100]), [0]);
  // From PyTorch 2.
  assertClose(
    t,
    await lossOf([0, 2], { weight: ws.tensor([1, 2, 4], { device }), labelSmoothing: 0.3 }),
    [0.8394538451554927],
  );
  assertInvalid(t, () => lossOf([0, 1], { labelSmoothing: 2 }), /^crossEntropy: expected labelSmoothing .*got 2/);
});

deviceTest('countPositives leaves out background, ignored labels and ignoreIndex', async (t, device) => {
  const labels = new Random().integers(5001, -1, 6);
  const count = ws.countPositives(ws.tensor(labels, { dtype: 'int8', device }), 5, { ignoreIndex: 2 });
  t.is(await count.item(), labels.filter((label) => [0, 1, 3, 4].includes(label)).length);
});
