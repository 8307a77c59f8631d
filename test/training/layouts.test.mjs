// Parameters as real models have them: channels-last, tied, and saved by a run in another layout or dtype.
import * as ws from 'warpstep';
import { parameterOf, trainingBits } from '../helpers/adam-cases.mjs';
import { assertClose, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { assertSameBits, bitsOf } from '../helpers/kernels.mjs';
import { Random } from '../helpers/random.mjs';
import { adamUpdate } from '../reference/adam.mjs';

const SHAPE = [2, 3, 4, 5];
const SIZE = 120;
const LAYOUTS = {
  rowMajor: (options) => ws.zeros(SHAPE, options),
  channelsLast: (options) => ws.zeros([2, 4, 5, 3], options).permute([0, 3, 1, 2]),
  reversed: (options) => ws.zeros([5, 4, 3, 2], options).permute([3, 2, 1, 0]),
};
const valuesOf = (seed) => Float64Array.from(new Random(seed).values(SIZE, 'bfloat16'));
const fullStateOf = (optimizer) => optimizer.fullStateDict?.() ?? optimizer.stateDict();

function train(Optimizer, layout, options, steps) {
  const parameter = ws.parameter(LAYOUTS[layout](options).write(valuesOf(0)));
  const optimizer = new Optimizer([parameter], { lr: 0.1 });
  const step = (seed) => {
    parameter.grad.write(valuesOf(seed));
    optimizer.step();
  };
  for (let seed = 1; seed <= steps; seed++) step(seed);
  return { parameter, optimizer, step, bits: () => bitsOf({ value: parameter.value, ...fullStateOf(optimizer) }) };
}

function referenceAfter(steps) {
  let state = { value: valuesOf(0), m: new Float64Array(SIZE), v: new Float64Array(SIZE) };
  for (let step = 1; step <= steps; step++) state = adamUpdate({ ...state, grad: valuesOf(step) }, { step, lr: 0.1 });
  return state;
}

for (const Optimizer of [ws.FusedAdam, ws.ShardedAdam]) {
  const { name } = Optimizer;

  deviceTest(`${name}: a channels-last value with gradient 1 and lr 0.5 becomes -0.5`, async (t, device) => {
    const parameter = ws.parameter(LAYOUTS.channelsLast({ device }));
    parameter.grad.fill(1);
    new Optimizer([parameter], { lr: 0.5 }).step();
    assertClose(t, await parameter.value.read(), Array(SIZE).fill(-0.5));
  });

  deviceTest(`${name}: a saved state has the parameter's shape, and resumes in any layout`, async (t, device) => {
    const [options, path] = [{ dtype: 'bfloat16', device }, checkpointPath(t)];
    const unbroken = await train(Optimizer, 'rowMajor', options, 3).bits();
    for (const from of Object.keys(LAYOUTS)) {
      const first = train(Optimizer, from, options, 2);
      await ws.save(path, fullStateOf(first.optimizer));
      const { tensors } = await ws.load(path, { device: 'cpu' });
      t.deepEqual(tensors['state.0.exp_avg'].shape, SHAPE);
      assertClose(t, await tensors['state.0.master'].read(), referenceAfter(2).value, { scale: 4 });
      for (const to of Object.keys(LAYOUTS)) {
        const resumed = train(Optimizer, to, options, 0);
        resumed.optimizer.loadStateDict(to === 'reversed' ? fullStateOf(first.optimizer) : tensors);
        resumed.parameter.value.copyFrom(first.parameter.value);
        resumed.step(3);
        const { grad_norm: norm, ...bits } = await resumed.bits();
        // The norm is summed in the order of memory.
        assertSameBits(t, { ...bits, grad_norm: norm }, { ...unbroken, grad_norm: norm });
      }
    }
  });

  deviceTest(
    `${name}: a state loads into an optimizer of another dtype, before or after the values`,
    async (t, device) => {
      for (const dtypes of [
        ['bfloat16', 'float32'],
        ['float32', 'bfloat16'],
      ]) {
        for (const valuesFirst of [true, false]) {
          const first = train(Optimizer, 'rowMajor', { dtype: dtypes[0], device }, 2);
          const second = train(Optimizer, 'rowMajor', { dtype: dtypes[1], device }, 1);
          const loads = [
            () => second.parameter.value.copyFrom(first.parameter.value),
            () => second.optimizer.loadStateDict(first.optimizer.stateDict()),
          ];
          for (const load of valuesFirst ? loads : loads.toReversed()) load();
          const start = {
            ...referenceAfter(2),
            value: await second.parameter.value.read('float64'),
            grad: valuesOf(3),
          };
          second.step(3);
          const stepped = second.optimizer.stateDict()['state.0.master'] ?? second.parameter.value;
          assertClose(t, await stepped.read(), adamUpdate(start, { step: 3, lr: 0.1 }).value, { scale: 4 });
        }
      }
    },
  );

  deviceTest(`${name}: a parameter that is listed twice counts once`, async (t, device) => {
    const run = (listOf) => {
      const parameters = [parameterOf(device, [1, 2], 3, 'float16'), parameterOf(device, [1], 4)];
      const optimizer = new Optimizer(listOf(...parameters), { lr: 0.25, maxGradNorm: 1 });
      optimizer.step();
      return trainingBits(parameters, optimizer);
    };
    const once = await run((a, b) => [a, b]);
    assertSameBits(t, await run((a, b) => [a, a, b, { ...a }]), once);
    assertSameBits(t, await run((a, b) => [a, b, { value: a.value.reshape([2]), grad: a.grad.reshape([2]) }]), once);
  });

  deviceTest(`${name}: loadStateDict swaps two of its own live views`, async (t, device) => {
    const optimizer = new Optimizer([parameterOf(device, [0], 1), parameterOf(device, [0], 5)]);
    optimizer.step();
    const state = optimizer.stateDict();
    const [first, second] = [state['state.0.exp_avg'], state['state.1.exp_avg']];
    optimizer.loadStateDict({ ...state, 'state.0.exp_avg': second, 'state.1.exp_avg': first });
    assertClose(t, [await first.item(), await second.item()], [0.5, 0.1]);
  });
}

deviceTest('a shard loads into its own layout, and is refused by any other', async (t, device) => {
  const sharded = (layout, steps) => train(ws.ShardedAdam, layout, { device }, steps);
  const [first, same] = [sharded('channelsLast', 2), sharded('channelsLast', 0)];
  same.optimizer.loadStateDict(first.optimizer.stateDict());
  assertSameBits(t, await bitsOf(same.optimizer.stateDict()), await bitsOf(first.optimizer.stateDict()));
  const plain = sharded('rowMajor', 0);
  for (const [from, to] of [
    [first, plain],
    [plain, first],
  ])
    assertThrows(
      t,
      () => to.optimizer.loadStateDict(from.optimizer.stateDict()),
      'ERR_BAD_CHECKPOINT',
      /strides.*fullStateDict/,
    );
});

deviceTest('single steps take any dense layout, moments in another, and an entry twice', async (t, device) => {
  for (const momentLayout of Object.values(LAYOUTS)) {
    const parameter = ws.parameter(LAYOUTS.channelsLast({ device }).write(valuesOf(0)));
    const [m, v, copy] = ['float32', 'float32', 'bfloat16'].map((dtype) => momentLayout({ dtype, device }));
    for (const step of [1, 2]) {
      parameter.grad.write(valuesOf(step));
      ws.adamStep(
        [0, 1].map(() => ({ ...parameter, m, v, copy })),
        { step, lr: 0.1 },
      );
    }
    for (const [key, tensor] of Object.entries({ value: parameter.value, m, v }))
      assertClose(t, await tensor.read(), referenceAfter(2)[key], { scale: 4, label: key });
    assertSame(t, await copy.read(), await parameter.value.to({ dtype: 'bfloat16' }).read());
  }
});
