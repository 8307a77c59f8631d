import assert from 'node:assert';
import { inspect } from 'node:util';
import * as ws from 'warpstep';
import { assertInvalid, assertRejects } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { peakBytesOf } from '../helpers/kernels.mjs';
import { bytesLeftBy } from '../helpers/work.mjs';

const counting = (shape, options) =>
  ws.tensor(
    Int32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => i),
    { shape, ...options },
  );

deviceTest('console.log shows the values of any dtype and layout', (t, device) => {
  const shows = (data, dtype, expected) => t.is(inspect(ws.tensor(data, { dtype, device })).split(') ')[1], expected);
  t.is(inspect(ws.full([], 1 / 3, { device })), `Tensor(float32 [] on ${device}) 0.33333`);
  shows([NaN, -0, 1e-7, 1234567], 'float64', '[      NaN,        -0,      1e-7, 1.2346e+6]');
  shows([1.5, -Infinity], 'bfloat16', '[      1.5, -Infinity]');
  shows([2n ** 62n + 1n], 'int64', '[4611686018427387905]');
  shows([1234567], 'int32', '[1234567]');
  shows([true, false], 'bool', '[ true, false]');
  shows([], 'float32', '[]');
  t.regex(inspect(ws.tensor([1, 2], { dtype: 'complex64', device }).conj()), /\) \[1-2i\]$/);
  t.is(
    inspect(counting([2, 3], { device }).transpose()),
    `Tensor(int32 [3, 2] on ${device}) [\n  [0, 3],\n  [1, 4],\n  [2, 5]\n]`,
  );
});

deviceTest('a large tensor shows its corners, and only they are read', async (t, device) => {
  t.regex(inspect(counting([1000], { device })), /\[ {2}0, {3}1, {3}2, \.\.\., 997, 998, 999\]$/);
  const rows = inspect(counting([100, 100], { device })).split('\n');
  t.deepEqual(rows.slice(3, 6), [
    '  [ 200,  201,  202, ...,  297,  298,  299],',
    '  ...,',
    '  [9700, 9701, 9702, ..., 9797, 9798, 9799],',
  ]);
  const huge = ws.full([], 7, { device }).expand(Array(8).fill(50));
  t.true((await peakBytesOf(device, () => t.is(inspect(huge).match(/7/g).length, 2 ** 8))) < 2 ** 16);
});

deviceTest('messages, captures and disposed tensors have the short form', (t, device) => {
  const x = ws.zeros([2], { device });
  const short = `Tensor(float32 [2] on ${device})`;
  t.true(assertInvalid(t, () => x.item()).message.endsWith(`got ${short}`));
  t.is(ws.Graph.capture(() => inspect(x), device).result, short);
  const w = ws.parameter(x);
  ws.gradients([w], () => {
    t.is(inspect(ws.add(x, 1)), `${short} [1, 1]`);
    return ws.sum(x);
  });
  x.dispose();
  t.is(inspect(x), `Tensor(float32 [2] on ${device}, disposed)`);
});

deviceTest('printing leaves a late error for the next read', async (t, device) => {
  const x = ws.zeros([1, 2], { device });
  ws.softmaxFocalLoss(x, ws.full([1], 5, { dtype: 'int32', device }));
  t.regex(inspect(x), /\[0, 0\]/);
  await assertRejects(t, x.read(), 'ERR_INVALID_LABEL');
});

deviceTest('toArray gives nested arrays', async (t, device) => {
  const cases = [
    [counting([2, 1, 2], { device }).transpose(0, 2), [[[0, 2]], [[1, 3]]]],
    [ws.full([], 1.5, { dtype: 'float16', device }), 1.5],
    [ws.zeros([2, 0], { device }), [[], []]],
    [ws.tensor([1, 0], { dtype: 'bool', device }), [true, false]],
    [ws.tensor([3], { dtype: 'int64', device }), [3n]],
    [ws.tensor([1, 2], { dtype: 'complex64', device }), [[1, 2]]],
  ];
  for (const [tensor, expected] of cases) t.deepEqual(await tensor.toArray(), expected);
  assertInvalid(t, () => ws.zeros([2 ** 40, 0], { device }).toArray(), /^toArray: expected at most 16777216 values/);
});

deviceTest('deep comparisons tell tensors apart', (t, device) => {
  const [a, b] = [1, 2].map((value) => ws.full([2], value, { device }));
  for (const compare of [assert.deepStrictEqual, assert.deepEqual]) {
    t.throws(() => compare({ x: a }, { x: b }), { code: 'ERR_ASSERTION' });
    t.notThrows(() => compare({ x: a }, { x: a }));
  }
  t.notDeepEqual(a, b);
});

deviceTest("an op's results are disposed together, but for an out", (t, device) => {
  const [x, out] = [0, 1].map(() => ws.zeros([2, 2], { device }));
  const [labels, channels] = [ws.zeros([2], { dtype: 'int32', device }), ws.full([2], 1, { device })];
  const norm = new ws.SyncBatchNorm(2, { device, activation: 'relu' });
  const [anchors, boxes] = [
    [1, 4],
    [2, 1, 4],
  ].map((shape) => ws.zeros(shape, { device }));
  const boxLabels = labels.reshape([2, 1]);
  const calls = [
    () => ws.crossEntropyWithGrad(x, labels),
    () => ws.sigmoidFocalLossWithGrad(x, labels, { out }),
    () => norm.forward(x, { residual: x }),
    () => ws.syncBnForwardOutput(x, { mean: channels, variance: channels, out: { output: out } }),
    () => ws.syncBnBackwardParam(x, x),
    () => ws.matchAnchors(anchors, boxes, boxLabels, { classes: 1 }),
  ];
  for (const call of calls)
    t.is(
      bytesLeftBy(device, () => call()[Symbol.dispose]()),
      0,
      String(call),
    );
  t.false(out.isDisposed || x.isDisposed);

  // They still serve as plain objects.
  const first = ws.syncBnBackwardParam(x, x);
  t.deepEqual(
    { ...ws.syncBnBackwardParam(x, x, { out: first }) },
    { weightGrad: first.weightGrad, biasGrad: first.biasGrad },
  );
});
