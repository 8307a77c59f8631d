import { createRequire } from 'node:module';
import { inspect } from 'node:util';
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import { assertInvalid, assertThrows } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { assertSameBits, bitsOf } from '../helpers/kernels.mjs';
import { bytesLeftBy } from '../helpers/work.mjs';
import test from '../helpers/test.mjs';

class Model extends nn.Module {
  width = 3;
  absent = undefined;

  constructor(placement) {
    super();
    const { device } = placement;
    this.scale = ws.parameter(ws.randn([3], placement));
    this.order = ws.tensor([2, 0, 1], { dtype: 'int32', device });
    this.embedding = new nn.Embedding(5, 3, placement);
    this.stages = [[new nn.Sequential(new nn.Linear(3, 3, placement), new nn.ReLU(), new nn.BatchNorm(3, { device }))]];
    this.parts = {
      drop: new nn.Dropout(0.5, { device }),
      byName: new Map([['norm', new ws.SyncBatchNorm(3, { device })]]),
    };
    this.head = new nn.Linear(3, 5, { ...placement, bias: false });
    for (const tensor of Object.values(this.head.weight)) tensor.dispose();
    this.head.weight = this.embedding.weight;
  }
}

const NORM = ['weight', 'bias', 'running_mean', 'running_var', 'num_batches_tracked'];
const under = (prefix, names) => names.map((name) => `${prefix}.${name}`);
const without = (state, pattern) => Object.fromEntries(Object.entries(state).filter(([key]) => !pattern.test(key)));

/** A model whose every tensor differs from a new one's. */
function trained(placement) {
  const model = new Model(placement);
  for (const tensor of Object.values(without(model.stateDict(), /^head/))) ws.add(tensor, 1, { out: tensor });
  return model;
}

test('require and import give the same classes, on the same library', (t) => {
  const required = createRequire(import.meta.url)('warpstep/nn');
  t.is(required.Linear, nn.Linear);
  t.true(new required.Linear(1, 1).weight.value instanceof ws.Tensor);
});

cpuTest("keys are PyTorch's, and a tied parameter is listed once", (t, device) => {
  const model = new Model({ device });
  const start = ['scale', 'embedding.weight', ...under('stages.0.0.0', ['weight', 'bias'])];
  t.deepEqual(
    [...model.namedParameters().keys()],
    [...start, ...under('stages.0.0.2', NORM.slice(0, 2)), ...under('parts.byName.norm', NORM.slice(0, 2))],
  );
  t.deepEqual(model.parameters(), [...model.namedParameters().values()]);
  t.is(model.namedParameters().get('embedding.weight'), model.head.weight);
  t.deepEqual(Object.keys(model.stateDict()), [
    ...start.toSpliced(1, 0, 'order'),
    ...under('stages.0.0.2', NORM),
    ...under('parts.drop.generator', ['seed', 'position']),
    ...under('parts.byName.norm', NORM),
    'head.weight',
  ]);
});

cpuTest("a module's own parameters come before its layers', as in PyTorch", (t, device) => {
  class Scaled extends nn.Module {
    linear = new nn.Linear(1, 1, { device });
    scale = ws.parameter(ws.zeros([1], { device }));
  }
  t.deepEqual([...new Scaled().namedParameters().keys()], ['scale', 'linear.weight', 'linear.bias']);
});

cpuTest('a module may be shared, and may hold its parent', (t, device) => {
  class Twice extends nn.Module {
    first = new nn.Linear(1, 1, { device, bias: false });
    second = this.first;
    child = Object.assign(new (class Child extends nn.Module {})(), { parent: this });
  }
  const model = new Twice().eval();
  t.deepEqual([...model.namedParameters().keys()], ['first.weight']);
  t.deepEqual(Object.keys(model.stateDict()), ['first.weight', 'second.weight']);
  t.regex(String(model), /, 1 parameter$/);
  model.dispose();
  t.true(model.first.weight.value.isDisposed);
});

cpuTest('two tensors under one key are refused', (t, device) => {
  class Clashing extends nn.Module {
    a = { b: ws.zeros([], { device }) };
    'a.b' = ws.zeros([], { device });
  }
  assertInvalid(t, () => new Clashing().stateDict(), /got two for 'a.b'/);
});

cpuTest('train, eval and assigning training reach every layer, through overrides', (t, device) => {
  const model = new Model({ device });
  const modes = () => [model, model.stages[0][0].layers[2], model.parts.drop, model.parts.byName.get('norm')];
  const expectAll = (on) => t.true(modes().every(({ training }) => training === on));
  expectAll(true);
  t.is(model.eval(), model);
  expectAll(false);
  t.is(model.train(), model);
  expectAll(true);
  model.training = false;
  expectAll(false);
  assertInvalid(t, () => model.train(0), /^train: expected on to be true or false/);

  class FrozenNorm extends nn.BatchNorm {
    train() {
      return super.train(false);
    }
  }
  t.false(new nn.Sequential(new FrozenNorm(1, { device })).train().layers[0].training);
});

deviceTest('a state goes through a file, in place', async (t, device) => {
  const [source, target] = [trained({ device }), new Model({ device })];
  const views = target.stateDict();
  const path = checkpointPath(t);
  await ws.save(path, source.stateDict());
  t.deepEqual(target.loadStateDict((await ws.load(path, { device: 'cpu' })).tensors), { missing: [], unexpected: [] });
  assertSameBits(t, await bitsOf(views), await bitsOf(source.stateDict()));
});

deviceTest('loading casts, and reaches the masters of an optimizer', (t, device) => {
  const layer = new nn.Linear(1, 1, { dtype: 'bfloat16', device, bias: false });
  const optimizer = new ws.FusedAdam(layer.parameters(), { lr: 0.5, group: null });
  layer.loadStateDict({ weight: ws.full([1, 1], 4, { dtype: 'float64', device }) });
  layer.weight.grad.fill(1);
  optimizer.step();
  t.deepEqual([...layer.weight.value.readSync('float32')], [3.5]);
});

cpuTest('a strict load needs no generator, no batch count, and one key of a tied parameter', async (t, device) => {
  const [source, target] = [trained({ device }), new Model({ device })];
  const optional = /generator|num_batches_tracked/;
  const untouched = await bitsOf(target.stateDict());
  const state = without(without(source.stateDict(), optional), /^embedding/);
  t.deepEqual(target.loadStateDict(state), { missing: [], unexpected: [] });
  assertSameBits(t, await bitsOf(target.stateDict()), {
    ...untouched,
    ...(await bitsOf(without(source.stateDict(), optional))),
  });
});

cpuTest('strict: false loads what matches and reports the rest', async (t, device) => {
  const [source, target] = [trained({ device }), new Model({ device })];
  const state = { ...without(source.stateDict(), /^scale/), extra: source.order };
  const { scale } = await bitsOf(target.stateDict());
  t.deepEqual(target.loadStateDict(state, { strict: false }), { missing: ['scale'], unexpected: ['extra'] });
  assertSameBits(t, await bitsOf(target.stateDict()), { ...(await bitsOf(source.stateDict())), scale });
});

cpuTest('a load that throws changes nothing', async (t, device) => {
  const [good, model] = [trained({ device }).stateDict(), new Model({ device })];
  const before = await bitsOf(model.stateDict());
  const refuses = (message, state, options) => assertInvalid(t, () => model.loadStateDict(state, options), message);
  const last = (tensor) => ({ ...good, 'head.weight': tensor });
  refuses(/missing keys \[ 'scale' \] and unexpected keys \[ 'extra' \]/, {
    ...without(good, /^scale/),
    extra: good.scale,
  });
  refuses(/shape of state\['head.weight'\] to be \[5, 3\], got \[3, 5\]/, last(ws.zeros([3, 5])), { strict: false });
  refuses(/dtype of state\['head.weight'\]/, last(ws.zeros([5, 3], { dtype: 'int32' })));
  refuses(/state\['head.weight'\] to be a Tensor/, last([1]));
  refuses(/state to be a plain object/, new Map());
  refuses(/unknown option 'strcit'/, good, { strcit: false });
  assertInvalid(t, () => ws.Graph.capture(() => model.loadStateDict(good), device), /inside Graph.capture/);
  assertInvalid(t, () => ws.gradients([model.head.weight], () => model.loadStateDict(good)), /gradient/);
  assertSameBits(t, await bitsOf(model.stateDict()), before);
});

deviceTest('its own tensors may be loaded, swapped', (t, device) => {
  const pair = new nn.Sequential(...[0, 1].map(() => new nn.Linear(1, 1, { device, bias: false })));
  const state = pair.stateDict();
  state['0.weight'].fill(1);
  state['1.weight'].fill(2);
  pair.loadStateDict({ '0.weight': state['1.weight'], '1.weight': state['0.weight'] });
  t.deepEqual(
    pair.parameters().map(({ value }) => value.readSync()[0]),
    [2, 1],
  );
});

deviceTest('a module keeps its state whichever scope made it, and dispose frees all of it', (t, device) => {
  let model;
  const left = bytesLeftBy(device, () => {
    ws.scope(() => {
      model = ws.scope(() => new Model({ device }));
    });
    ws.scope(() => void model.loadStateDict(model.stateDict()));
    t.false(model.parameters().some(({ grad }) => grad.isDisposed));
    model.dispose();
    model[Symbol.dispose]();
  });
  t.is(left, 0);
  assertThrows(t, () => model.stateDict(), 'ERR_DISPOSED');
});

cpuTest('it prints its layers and its parameter count', (t, device) => {
  const expected = `Model(
  embedding: Embedding(5, 3)
  stages.0.0: Sequential(
    0: Linear(3, 3)
    1: ReLU()
    2: BatchNorm(3)
  )
  parts.drop: Dropout(0.5)
  head: Linear(3, 5, { bias: false })
), 42 parameters`;
  const model = new Model({ device });
  t.is(inspect(model), expected);
  t.is(String(model), expected);
  t.is(inspect(model, { depth: 0 }), '[Model]');
  t.is(inspect(new nn.Linear(100, 10, { device })), 'Linear(100, 10), 1,010 parameters');
});
