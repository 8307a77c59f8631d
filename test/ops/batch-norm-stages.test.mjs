import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { BATCH_NORM_SAMPLE, checkStages, LARGE_LAYOUTS, OFFSETS, SMALL_LAYOUTS } from '../helpers/batch-norm-cases.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkProperty } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { AWKWARD_LAYOUTS, makeTensor } from '../helpers/tensors.mjs';
import { backwardParam, batchNormBackward, batchNormForward } from '../reference/batch-norm.mjs';
import { FLOAT_DTYPES } from '../reference/cast.mjs';

for (const [dtypeIndex, dtype] of FLOAT_DTYPES.entries()) {
  deviceTest(`${dtype}: planes and columns at every offset`, async (t, device) => {
    for (const layout of SMALL_LAYOUTS) {
      for (const offsets of OFFSETS) await checkStages(t, device, { ...layout, dtype, offsets, giveOut: true });
    }
  });

  deviceTest(`${dtype}: inputs that span many blocks`, async (t, device) => {
    for (const layout of LARGE_LAYOUTS.filter((_, index) => index % 2 === dtypeIndex % 2)) {
      await checkStages(t, device, { ...layout, dtype });
    }
  });
}

deviceTest('random shapes, dtypes, offsets and options match the reference', (t, device) =>
  checkProperty(
    t,
    {
      ...BATCH_NORM_SAMPLE,
      giveOut: fc.boolean(),
      groupSize: fc.constantFrom(1, 2, 8),
      momentum: fc.constantFrom(0, 0.1, 1),
      eps: fc.constantFrom(1e-5, 0.1),
    },
    (t, sample) => checkStages(t, device, sample),
    { runs: 80 },
  ),
);

deviceTest('data far from 0 keeps its variance', async (t, device) => {
  const x = ws.tensor([[9999], [10000], [10001]], { device });
  const mean = ws.syncBnForwardMean(x);
  assertSame(t, await mean.read(), [10000]);
  assertClose(t, await ws.syncBnForwardVar(x, mean).read(), [2 / 3]);
});

deviceTest('the variance is about the mean that it is given', async (t, device) => {
  const variance = ws.syncBnForwardVar(ws.tensor([[1], [2], [3]], { device }), ws.tensor([5], { device }));
  assertClose(t, await variance.read(), [(16 + 9 + 4) / 3]);
});

deviceTest('averaging between the stages gives batch norm over the joined batch', async (t, device) => {
  const shape = [6, 3, 5];
  const random = new Random();
  const [x, dy] = [random.values(90), random.values(90)];
  const halves = (values) => {
    const whole = makeTensor(values, { shape, dtype: 'float64', device });
    return [whole.slice(0, 0, 3), whole.slice(0, 3)];
  };
  const average = ([a, b]) => ws.mul(ws.add(a, b), 0.5);
  const [inputs, upstream] = [halves(x), halves(dy)];
  const mean = average(inputs.map((input) => ws.syncBnForwardMean(input)));
  const variance = average(inputs.map((input) => ws.syncBnForwardVar(input, mean)));
  const running = inputs.map(() => ws.full([3], 1, { dtype: 'float64', device }));
  const forwards = inputs.map((input, rank) =>
    ws.syncBnForwardOutput(input, { mean, variance, runningVar: running[rank], groupSize: 2 }),
  );
  const sums = upstream.map((grad, rank) => ws.syncBnBackwardParam(grad, forwards[rank].norm));
  const [weightGrad, biasGrad] = ['weightGrad', 'biasGrad'].map((key) => average(sums.map((own) => own[key])));

  const joined = batchNormForward(x, shape, { runningVar: [1, 1, 1] });
  const { inputGrad } = batchNormBackward(dy, shape, joined);
  const tolerance = { dtype: 'float64', scale: 4 };
  for (const [rank, { output, norm, std }] of forwards.entries()) {
    const own = (values) => values.slice(45 * rank, 45 * (rank + 1));
    const dx = ws.syncBnBackwardData(upstream[rank], { weightGrad, biasGrad, norm, std });
    assertClose(t, await output.read(), own(joined.output), tolerance);
    assertClose(t, await dx.read(), own(inputGrad), tolerance);
    assertClose(t, await running[rank].read(), joined.runningVar, tolerance);
  }
});

deviceTest('gradOutput and norm may have different strides, and norm may be 16-bit too', async (t, device) => {
  const shape = [3, 4, 40];
  const random = new Random();
  for (const dtype of FLOAT_DTYPES) {
    const [dy, norm] = [random.values(480, dtype), random.values(480, dtype)];
    const { weightGrad } = backwardParam(dy, shape, norm);
    for (const [label, layoutOf] of Object.entries(AWKWARD_LAYOUTS)) {
      const gradOutput = makeTensor(dy, { shape, dtype, device, ...layoutOf(shape) });
      const sums = ws.syncBnBackwardParam(gradOutput, makeTensor(norm, { shape, dtype, device }));
      assertClose(t, await sums.weightGrad.read(), weightGrad, { dtype: sums.weightGrad.dtype, scale: 120, label });
    }
  }
});

deviceTest('an empty batch has zero sums and leaves the running statistics', async (t, device) => {
  const x = ws.zeros([0, 2, 5], { device });
  const mean = ws.syncBnForwardMean(x);
  const variance = ws.syncBnForwardVar(x, mean);
  const [runningMean, runningVar] = [ws.full([2], 3, { device }), ws.full([2], 4, { device })];
  const { norm, std } = ws.syncBnForwardOutput(x, { mean, variance, runningMean, runningVar });
  const sums = ws.syncBnBackwardParam(x, norm);
  t.deepEqual(ws.syncBnBackwardData(x, { ...sums, norm, std }).shape, [0, 2, 5]);
  for (const zero of [mean, variance, sums.weightGrad, sums.biasGrad]) assertSame(t, await zero.read(), [0, 0]);
  assertSame(t, [...(await runningMean.read()), ...(await runningVar.read())], [3, 3, 4, 4]);
});

deviceTest('bad arguments are named, and change nothing', async (t, device) => {
  const zeros = (shape, dtype) => ws.zeros(shape, { dtype, device });
  const [x, table, runningMean] = [zeros([4, 3]), zeros([3]), ws.full([3], 2, { device })];
  const third = (options) => () => ws.syncBnForwardOutput(x, { mean: table, variance: table, runningMean, ...options });
  assertInvalid(t, () => ws.syncBnForwardMean(table), /^syncBnForwardMean: .*x to be \[N, C, \.\.\.\], got \[3\]/);
  assertInvalid(t, () => ws.syncBnForwardMean(zeros([4, 3], 'int32')), /dtype of x .*got 'int32'/);
  assertInvalid(t, () => ws.syncBnForwardVar(x, zeros([4])), /shape of mean to be \[3\], got \[4\]/);
  assertInvalid(t, () => ws.syncBnForwardVar(x, zeros([3], 'float16')), /dtype of mean .*got 'float16'/);
  assertInvalid(t, third({ variance: undefined }), /variance to be .*got undefined/);
  assertInvalid(t, third({ groupSize: 0 }), /groupSize .*got 0/);
  assertInvalid(t, third({ momentum: 1.5 }), /momentum .*got 1.5/);
  assertInvalid(t, third({ epsilon: 1 }), /unknown option 'epsilon'/);
  assertInvalid(t, third({ out: { norm: zeros([4, 3], 'float16') } }), /dtype of out.norm to be float32/);
  assertInvalid(t, () => ws.syncBnBackwardParam(x, zeros([5, 3])), /shape of norm to be \[4, 3\], got \[5, 3\]/);
  assertInvalid(t, () => ws.syncBnBackwardData(x, { weightGrad: table, biasGrad: table, norm: x }), /std to be/);
  assertSame(t, await runningMean.read(), [2, 2, 2]);
});
