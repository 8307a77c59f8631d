// How losses give their gradient inside `gradients`.
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { focalTolerance, LOSSES } from '../helpers/focal-cases.mjs';
import { nativeCallsOf } from '../helpers/native-calls.mjs';
import { Random } from '../helpers/random.mjs';

const LABELS = [2, -1, 0, 1];
const VALUES = new Random().values(12);
const TOLERANCE = focalTolerance('float64', { range: 12, terms: 3 });

function problemOn(device) {
  const x = ws.parameter(ws.tensor(Float64Array.from(VALUES), { shape: [4, 3], device }));
  return { x, labels: ws.tensor(Int32Array.from(LABELS), { device }) };
}

for (const [kind, { loss: lossOf, withGrad, reference }] of Object.entries(LOSSES)) {
  const isLoss = (name) => name === `${kind}FocalLoss`;
  const assertGrad = async (t, x, options) =>
    assertClose(t, await x.grad.read(), reference(VALUES, LABELS, 3, options).grad, TOLERANCE);

  deviceTest(`${kind}: the root loss is one pass, scaled by gradOutput`, async (t, device) => {
    const { x, labels } = problemOn(device);
    for (const gradOutput of [8, ws.full([], 8, { device })]) {
      const calls = nativeCallsOf(() => ws.gradients([x], () => lossOf(x.value, labels), { gradOutput }));
      // The copy is into the parameter's own `grad`; an op before the loss would read the gradient where it is.
      t.deepEqual(calls, [`${kind}FocalLoss`, 'copy']);
      await assertGrad(t, x, { gradOutput: 8 });
    }
  });

  deviceTest(`${kind}: each term of a sum is one pass`, async (t, device) => {
    const { x, labels } = problemOn(device);
    const calls = nativeCallsOf(() =>
      ws.gradients([x], () => ws.add(lossOf(x.value, labels), lossOf(x.value, labels))),
    );
    t.is(calls.filter(isLoss).length, 2);
    await assertGrad(t, x, { gradOutput: 2 });
  });

  deviceTest(`${kind}: a loss that is scaled, or used twice, gets its real upstream gradient`, async (t, device) => {
    const { x, labels } = problemOn(device);
    ws.gradients([x], () => ws.mul(lossOf(x.value, labels), 0.5), { gradOutput: 3 });
    await assertGrad(t, x, { gradOutput: 1.5 });
    ws.gradients([x], () => {
      const loss = lossOf(x.value, labels);
      return ws.add(loss, loss);
    });
    await assertGrad(t, x, { gradOutput: 2 });
  });

  deviceTest(`${kind}: the tape keeps no logits, and a scaled loss is still right`, async (t, device) => {
    const { x, labels } = problemOn(device);
    const allocated = () => ws.memoryStats(device).allocatedBytes;
    ws.gradients([x], () => {
      const logits = x.value.to();
      const loss = lossOf(logits, labels);
      const before = allocated();
      logits.dispose();
      t.true(allocated() < before);
      return ws.mul(loss, -0.3);
    });
    await assertGrad(t, x, { gradOutput: -0.3 });
  });

  deviceTest(`${kind}: a scaled loss loses nothing to float16's range, or to a seed of 0`, async (t, device) => {
    const { x, labels } = problemOn(device);
    const narrow = ws.parameter(x.value.to({ dtype: 'float16' }));
    const options = { normalizer: 2 ** 30 };
    ws.gradients([narrow], () => ws.mul(lossOf(narrow.value, labels, options), 2 ** 30));
    const { grad } = withGrad(narrow.value, labels, { ...options, gradOutput: 2 ** 30 });
    t.true((await grad.read()).some((value) => Math.abs(value) > 0.01));
    assertSame(t, await narrow.grad.read(), await grad.read());
    for (const gradOutput of [0, ws.zeros([], { device })]) {
      ws.gradients([x], () => ws.mul(lossOf(x.value, labels), 2), { gradOutput });
      t.true((await x.grad.read()).every((value) => value === 0));
    }
  });

  deviceTest(`${kind}: the tape frees what it made, and refuses what it cannot derive`, async (t, device) => {
    const { x, labels } = problemOn(device);
    const weight = ws.parameter(ws.full([3], 1, { device }));
    await ws.synchronize(device);
    const before = ws.memoryStats(device).allocatedBytes;
    ws.gradients([x], () => lossOf(x.value, labels)).dispose();
    ws.gradients([x], () => ws.mul(lossOf(x.value, labels), 2)).dispose();
    assertInvalid(t, () => ws.gradients([x], () => withGrad(x.value, labels)), /logits to need no gradient/);
    const weighted = () => lossOf(x.value, labels, { weight: weight.value });
    assertInvalid(t, () => ws.gradients([x, weight], weighted), /weight to need no gradient/);
    const overwriting = () => {
      const loss = ws.mul(lossOf(x.value.to({ dtype: 'float16' }), labels), 2);
      labels.fill(0);
      return loss;
    };
    assertInvalid(t, () => ws.gradients([x], overwriting), /labels to be unchanged/);
    await ws.synchronize(device);
    t.is(ws.memoryStats(device).allocatedBytes, before);
  });
}

deviceTest('a masked element has no gradient, even if the upstream gradient is infinite', async (t, device) => {
  for (const dtype of ['bfloat16', 'float32']) {
    const x = ws.parameter(ws.tensor([3, 5], { dtype, device }));
    const [target, weight] = [ws.zeros([2], { device }), ws.tensor([0, 1], { device })];
    const scaledBy = (factor) => () => ws.mul(ws.smoothL1Loss(x.value, target, { weight, reduction: 'sum' }), factor);
    ws.gradients([x], scaledBy(0.75), { gradOutput: 2 });
    assertSame(t, await x.grad.read(), [0, 1.5]);
    ws.gradients([x], scaledBy(ws.full([], Infinity, { device })));
    assertSame(t, await x.grad.read(), [0, Infinity]);
  }
});
