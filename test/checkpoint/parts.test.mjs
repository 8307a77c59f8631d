import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import { assertInvalid, assertRejects } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { assertSameBits, bitsOf } from '../helpers/kernels.mjs';

function startRun(device, seed) {
  const model = new nn.Linear(3, 2, { dtype: 'bfloat16', device, seed });
  return {
    model,
    optimizer: new ws.FusedAdam(model.parameters()),
    generator: new ws.RandomGenerator(seed, { device }),
  };
}

function step({ model, optimizer, generator }) {
  ws.gradients(model.parameters(), () => ws.sum(model.forward(ws.randn([4, 3], { dtype: 'bfloat16', generator }))));
  optimizer.step();
}

deviceTest('a run is saved and resumed by the names of its parts', async (t, device) => {
  const [first, second] = [1, 2].map((seed) => startRun(device, seed));
  const values = { step: 1, best: Infinity, rate: 1e-7, note: '12', done: false };
  const path = checkpointPath(t);
  step(first);
  const saving = ws.saveState(path, { ...first, ...values, stateless: new nn.ReLU() });
  step(first);
  await saving;
  t.deepEqual(await ws.loadState(path, { ...second, stateless: new nn.ReLU() }), values);
  step(second);
  for (const name of Object.keys(first))
    assertSameBits(t, await bitsOf(second[name].stateDict()), await bitsOf(first[name].stateDict()));
});

cpuTest('some parts load alone, also from what load gave, and a missing one is named', async (t, device) => {
  const [{ model }, other] = [1, 2].map((seed) => startRun(device, seed));
  const path = checkpointPath(t);
  await ws.saveState(path, { model, model2: other.model });
  const before = await bitsOf(other.model.stateDict());
  await assertRejects(
    t,
    ws.loadState(path, other),
    'ERR_INVALID_ARGUMENT',
    /part 'optimizer', got \[ 'model', 'model2' \]/,
  );
  assertSameBits(t, await bitsOf(other.model.stateDict()), before);
  const { tensors } = await ws.load(path);
  t.deepEqual(await ws.loadState({ tensors, metadata: { format: 'pt' } }, { model: other.model }), { format: 'pt' });
  assertSameBits(t, await bitsOf(other.model.stateDict()), await bitsOf(model.stateDict()));
});

cpuTest('what is not a part is refused', (t, device) => {
  const [path, { model }] = [checkpointPath(t), startRun(device, 1)];
  assertInvalid(t, () => ws.saveState(path, { step: undefined }), /^saveState: expected parts.step to be a number/);
  assertInvalid(t, () => ws.saveState(path, { 'a.b': model }), /without a dot/);
  assertInvalid(t, () => ws.saveState(path, model), /expected parts to be a plain object/);
  assertInvalid(
    t,
    () => ws.loadState(path, { step: 1 }),
    /^loadState: expected parts.step to be something with stateDict/,
  );
});
