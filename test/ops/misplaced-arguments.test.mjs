// Calls written by analogy with other libraries, which would otherwise run and do something else.
import * as ws from 'warpstep';
import { assertInvalid } from '../helpers/assertions.mjs';
import { cpuTest } from '../helpers/devices.mjs';

cpuTest('a tensor in place of the options is refused', (t, device) => {
  const [x, labels] = [ws.zeros([2, 2], { device }), ws.zeros([2], { dtype: 'int32', device })];
  const calls = [
    () => ws.matmul(x, x, x),
    () => ws.add(x, x, x),
    () => ws.softmaxFocalLoss(x, labels, x),
    () => x.to(new Map()),
  ];
  for (const call of calls) assertInvalid(t, call, /options to be a plain object/);
});

cpuTest('settings on a parameter, and unknown keys on a state, are refused', (t, device) => {
  const [value, grad, m, v] = [0, 1, 2, 3].map(() => ws.zeros([2], { device }));
  assertInvalid(
    t,
    () => new ws.FusedAdam([{ value, grad, lr: 0.5 }]),
    /parameters\[0\] has lr, which belongs to a group/,
  );
  assertInvalid(t, () => new ws.FusedAdam([{ parameters: [{ value, grad }], lr: -1 }]), /parameters\[0\]\.lr/);
  assertInvalid(t, () => ws.adamStep([{ value, grad, m, v, p_copy: v }], { step: 1 }), /'p_copy' in states\[0\]/);
});

cpuTest('rows of typed arrays keep their dtype', async (t, device) => {
  t.deepEqual(await ws.tensor([Int32Array.of(2 ** 24 + 1)], { device }).read(), Int32Array.of(2 ** 24 + 1));
});

cpuTest("a layer loads a state made of its own tensors' views", async (t, device) => {
  const layer = new ws.SyncBatchNorm(1, { device });
  const state = layer.stateDict();
  layer.loadStateDict({ ...state, weight: state.bias, bias: state.weight });
  t.deepEqual([await layer.weight.value.item(), await layer.bias.value.item()], [0, 1]);
});
