// Every assignment to an optimizer, its groups or its parameters takes effect or throws.
import * as ws from 'warpstep';
import { AdamPair, parameterOf, trainingBits } from '../helpers/adam-cases.mjs';
import { assertClose, assertInvalid, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { assertSameBits, bitsOf } from '../helpers/kernels.mjs';

/** Runs a statement as sloppy code, which is not told when an ordinary assignment fails. */
const sloppy = (statement, names) => () => new Function(...Object.keys(names), statement)(...Object.values(names));

function steppers(optimizer, device) {
  const graph = ws.Graph.capture(() => optimizer.step(), device);
  return { called: () => optimizer.step(), replayed: () => graph.replay() };
}

for (const Optimizer of [ws.FusedAdam, ws.ShardedAdam]) {
  for (const how of ['called', 'replayed']) {
    const title = `${Optimizer.name}, ${how}`;

    deviceTest(`${title}: an assigned weightDecay of 0.5 halves a value`, async (t, device) => {
      const parameter = parameterOf(device, [1], 0);
      const optimizer = new Optimizer([parameter], { lr: 1 });
      const step = steppers(optimizer, device)[how];
      optimizer.paramGroups[0].weightDecay = 0.5;
      step();
      t.is(await parameter.value.item(), 0.5);
    });

    deviceTest(
      `${title}: assigned settings follow the reference, with frozen groups out of the norm`,
      async (t, device) => {
        const groups = [{}, { frozen: true }, {}];
        const specs = [0, 1, 2].flatMap((group) =>
          ['float16', 'float32', 'float64'].map((dtype) => ({ size: 2051, dtype, group })),
        );
        const pair = new AdamPair(device, specs, { lr: 0.05, maxGradNorm: 50 }, { Optimizer, groups });
        if (how === 'replayed') pair.optimizer.step = steppers(pair.optimizer, device).replayed;
        const changes = [
          [0, { betas: [0.5, 0.75] }],
          [2, { eps: 0.1, weightDecay: 0.2 }],
          [0, { frozen: true }],
          [1, { frozen: false }],
          [0, { frozen: false, lr: 0.01 }],
        ];
        for (const [group, settings] of changes) {
          Object.assign(pair.optimizer.paramGroups[group], settings);
          Object.assign(groups[group], settings);
          t.like(pair.optimizer.paramGroups[group], settings);
          pair.step((grads) => specs.forEach((spec, i) => groups[spec.group].frozen && (grads[i][7] = NaN)));
        }
        await pair.assertAgree(t);
      },
    );

    deviceTest(`${title}: a group sits out 5000 steps bit for bit, and its first move is -lr`, async (t, device) => {
      const [busy, idle] = [parameterOf(device, [0], 1), parameterOf(device, [0, 0], 3)];
      const optimizer = new Optimizer([{ parameters: [busy] }, { parameters: [idle], weightDecay: 0.5 }], { lr: 0.1 });
      const step = steppers(optimizer, device)[how];
      optimizer.paramGroups[1].frozen = true;
      for (let i = 0; i < 5000; i++) step();
      const state = optimizer.stateDict();
      for (const tensor of [idle.value, state['state.1.exp_avg'], state['state.1.exp_avg_sq']])
        assertSame(t, await tensor.read(), [0, 0]);
      optimizer.paramGroups[1].frozen = false;
      step();
      assertClose(t, await idle.value.read(), [-0.1, -0.1]);
    });
  }

  deviceTest(
    `${Optimizer.name}: a 16-bit value that is written while frozen replaces its master`,
    async (t, device) => {
      const parameter = parameterOf(device, [1], 0, 'float16');
      const optimizer = new Optimizer([{ parameters: [parameter], frozen: true }]);
      parameter.value.fill(7);
      optimizer.step();
      optimizer.paramGroups[0].frozen = false;
      optimizer.step();
      t.is(await parameter.value.item(), 7);
    },
  );

  deviceTest(`${Optimizer.name}: what cannot take effect throws, in sloppy mode too`, async (t, device) => {
    const p = parameterOf(device, [1], 1);
    const names = { p, other: ws.zeros([1], { device }), optimizer: new Optimizer([p], { lr: 0.25 }) };
    const refusals = {
      'p.grad = other': /parameters\[0\].grad cannot be replaced/,
      'p.grad = null': /parameters\[0\].grad cannot be replaced/,
      'p.value = other': /parameters\[0\].value cannot be replaced/,
      'optimizer.lr = 0': /assign paramGroups\[i\].lr/,
      'optimizer.maxGradNorm = 1': /fixed when the optimizer is made/,
      'optimizer.lossScale = 2': /lossScale cannot be assigned/,
      'optimizer.paramGroups = []': /paramGroups cannot be assigned/,
      'optimizer.paramGroups[0] = { lr: 0 }': /paramGroups\[0\] cannot be assigned/,
      'optimizer.paramGroups[1] = { lr: 0 }': /paramGroups\[1\] cannot be assigned/,
      'optimizer.paramGroups[0].weight_decay = 1': /weightDecay/,
      'optimizer.paramGroups[0].momentum = 0': /no property 'momentum'/,
      'optimizer.paramGroups[0].eps = undefined': /eps .*got undefined/,
      'optimizer.paramGroups[0].frozen = 1': /frozen .*got 1/,
      'optimizer.paramGroups[0].betas[1] = 1': /betas\[1\] .*got 1/,
      'optimizer.step(() => 0)': /expected no arguments/,
      'optimizer.zeroGrad({ setToNone: true })': /expected no arguments/,
      'optimizer.loadStateDict({}, { strict: false })': /at most 1 argument/,
      'new optimizer.constructor([p], {}, 0.1)': /at most 2 arguments/,
    };
    for (const [statement, message] of Object.entries(refusals)) assertInvalid(t, sloppy(statement, names), message);
    const [group] = names.optimizer.paramGroups;
    assertInvalid(t, () => ws.Graph.capture(() => (group.frozen = true), device), /setting frozen: not allowed inside/);
    sloppy('optimizer.paramGroups[0].betas[0] = 0.5; p.grad = p.grad', names)();
    t.deepEqual({ ...group }, { lr: 0.25, betas: [0.5, 0.999], eps: 1e-8, weightDecay: 0, frozen: false });
    names.optimizer.step();
    assertClose(t, await p.value.read(), [0.75]);
    assertClose(t, await names.optimizer.stateDict()['state.0.exp_avg'].read(), [0.5]);
  });
}

deviceTest('a parameter is free again once its last optimizer is disposed', (t, device) => {
  const parameter = parameterOf(device, [1], 1);
  const optimizers = [new ws.FusedAdam([parameter, parameter]), new ws.FusedAdam([parameter])];
  for (const optimizer of optimizers) {
    assertInvalid(t, () => (parameter.grad = null), /cannot be replaced/);
    optimizer.dispose();
  }
  assertThrows(t, () => (optimizers[0].paramGroups[0].eps = 1), 'ERR_DISPOSED');
  parameter.grad = null;
  t.deepEqual(parameter, { value: parameter.value, grad: null });
});

deviceTest('where an assignment cannot be refused, the next step or replay is', (t, device) => {
  for (const parameter of [Object.seal(parameterOf(device, [1], 1)), Object.create(parameterOf(device, [1], 1))]) {
    const { called, replayed } = steppers(new ws.FusedAdam([parameter]), device);
    parameter.grad = ws.zeros([1], { device });
    for (const step of [called, replayed]) assertInvalid(t, step, /parameters\[0\].grad cannot be replaced/);
  }
});

deviceTest(
  "a state restores assigned settings and frozen steps, and leaves the constructor's alone",
  async (t, device) => {
    const create = (options) => {
      const parameters = [parameterOf(device, [1], 1), parameterOf(device, [1], 2, 'float16')];
      return {
        parameters,
        optimizer: new ws.FusedAdam(
          parameters.map((one) => ({ parameters: [one] })),
          options,
        ),
      };
    };
    const [first, resumed] = [create({ lr: 0.1 }), create()];
    Object.assign(first.optimizer.paramGroups[1], { betas: [0.5, 0.6], weightDecay: 0.3, frozen: true });
    first.optimizer.step();
    resumed.optimizer.paramGroups[0].eps = 5;
    resumed.optimizer.loadStateDict(first.optimizer.stateDict());
    resumed.parameters[0].value.copyFrom(first.parameters[0].value);
    for (const { optimizer } of [first, resumed]) {
      optimizer.step();
      optimizer.paramGroups[1].frozen = false;
      optimizer.step();
    }
    assertSameBits(
      t,
      await trainingBits(resumed.parameters, resumed.optimizer),
      await trainingBits(first.parameters, first.optimizer),
    );

    const { optimizer } = create({ weightDecay: 0.01 });
    optimizer.loadStateDict(first.optimizer.stateDict());
    t.deepEqual(
      optimizer.paramGroups.map(({ weightDecay }) => weightDecay),
      [0.01, 0.3],
    );
  },
);

deviceTest('a step and zeroGrad count as writes to what a backward pass has saved', async (t, device) => {
  const [weight, other] = [parameterOf(device, [2], 1), parameterOf(device, [3], 1)];
  const optimizer = new ws.FusedAdam([other]);
  const reading = (tensor, write) => () =>
    ws.gradients([weight], () => {
      const product = ws.mul(weight.value, tensor);
      write();
      return product;
    });
  assertInvalid(
    t,
    reading(other.grad, () => optimizer.zeroGrad()),
    /written in place/,
  );
  assertInvalid(
    t,
    reading(other.value, () => optimizer.step()),
    /step: not allowed inside gradients/,
  );
  const [m, v] = [ws.zeros([1], { device }), ws.zeros([1], { device })];
  for (const tensor of [other.value, m, v])
    assertInvalid(
      t,
      reading(tensor, () => ws.adamStep([{ ...other, m, v }], { step: 1 })),
      /written in place/,
    );

  const norm = new ws.SyncBatchNorm(1, { device });
  const x = ws.parameter(ws.tensor([[1], [2], [4]], { device }));
  for (const step of Object.values(steppers(new ws.FusedAdam([x]), device))) {
    const { saved } = norm.forward(x.value);
    const before = await bitsOf([norm.weight.grad]);
    step();
    assertInvalid(t, () => norm.backward(x.grad, saved));
    assertSameBits(t, await bitsOf([norm.weight.grad]), before);
  }
});
