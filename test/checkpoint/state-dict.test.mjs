import * as ws from 'warpstep';
import { parameterOf } from '../helpers/adam-cases.mjs';
import { assertThrows } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { assertSameBits, bitsOf } from '../helpers/kernels.mjs';
import { OPTIMIZERS, SmallModel, stateUnder } from '../helpers/small-model.mjs';

const STEPS = 14;

async function throughFile(t, tensors, device) {
  const path = checkpointPath(t);
  await ws.save(path, tensors);
  return (await ws.load(path, { device })).tensors;
}

for (const [name, options] of Object.entries(OPTIMIZERS)) {
  deviceTest(`${name}: a resumed run equals an unbroken one, wherever it stopped`, async (t, device) => {
    const unbroken = await new SmallModel(device, options).train(0, STEPS).bits();
    // At the start, right after a skip, and after the lr changed, part of the way to the next doubling of the scale.
    for (const stop of [0, 4, 7]) {
      const saved = await throughFile(t, new SmallModel(device, options).train(0, stop).state(), device);
      for (const order of [
        ['loadValues', 'loadOptimizer'],
        ['loadOptimizer', 'loadValues'],
      ]) {
        const resumed = new SmallModel(device, { ...options, seed: 2 }).train(20, 22);
        for (const load of order) resumed[load](saved);
        t.is(resumed.optimizer.paramGroups[0].lr, stop > 5 ? 0.007 : 0.02);
        assertSameBits(t, await resumed.train(stop, STEPS).bits(), unbroken);
      }
    }
  });
}

deviceTest(
  'a graph captured before loading goes on from the loaded state, which may be on the CPU',
  async (t, device) => {
    const original = new SmallModel(device).train(0, 7);
    const saved = await throughFile(t, original.state(), 'cpu');
    const resumed = new SmallModel(device, { seed: 2 });
    const graph = ws.Graph.capture(() => resumed.step(), device);
    resumed.loadValues(saved);
    resumed.loadOptimizer(saved);
    resumed.train(7, STEPS, () => graph.replay());
    assertSameBits(t, await resumed.bits(), await original.train(7, STEPS).bits());
    graph.dispose();
  },
);

deviceTest("a full state moves between FusedAdam and ShardedAdam, and a shard's does not", async (t, device) => {
  const source = new SmallModel(device).train(0, 7).optimizer.stateDict();
  const sharded = new SmallModel(device, OPTIMIZERS.ShardedAdam).optimizer;
  const fused = new SmallModel(device).optimizer;
  sharded.loadStateDict(source);
  fused.loadStateDict(await throughFile(t, sharded.fullStateDict(), device));
  assertSameBits(t, await bitsOf(fused.stateDict()), await bitsOf(source));

  const shard = sharded.stateDict();
  assertThrows(t, () => fused.loadStateDict(shard), 'ERR_BAD_CHECKPOINT', /rank 0 of 1.*FusedAdam.*fullStateDict/);
  const foreign = { ...shard, shard: ws.tensor([1, 2], { dtype: 'int32', device }) };
  assertThrows(t, () => sharded.loadStateDict(foreign), 'ERR_BAD_CHECKPOINT', /rank 1 of 2, and this is rank 0 of 1/);
});

deviceTest("SyncBatchNorm's keys are PyTorch's", (t, device) => {
  const describe = (options) => {
    const state = new ws.SyncBatchNorm(3, { device, ...options }).stateDict();
    return Object.entries(state).map(([key, { dtype, shape }]) => `${key} ${dtype} [${shape}]`);
  };
  const running = ['running_mean float32 [3]', 'running_var float32 [3]', 'num_batches_tracked int64 []'];
  t.deepEqual(describe(), ['weight float32 [3]', 'bias float32 [3]', ...running]);
  t.deepEqual(describe({ affine: false }), running);
});

deviceTest('a fixed loss scale is a setting, which loading leaves alone', async (t, device) => {
  const create = (lossScale) => new ws.FusedAdam([parameterOf(device, [1], 1)], { lossScale });
  const fixed = create(4);
  fixed.loadStateDict(create('dynamic').stateDict());
  t.is(await fixed.lossScale.item(), 4);
});

deviceTest('loadStateDict is strict, and changes nothing when it throws', async (t, device) => {
  const saved = new SmallModel(device).train(0, 7).state();
  const model = new SmallModel(device, { seed: 2 });
  const before = await model.bits();
  const scalar = (value, dtype = 'float64') => ws.tensor(value, { dtype, device });
  const gone = ws.zeros([40], { device });
  gone.dispose();

  // The faults are in the last key, so a load that copied as it went would show.
  const faultsAt = (key) => [
    [{ [key]: undefined }, 'ERR_INVALID_ARGUMENT', new RegExp(`have the key '${key}'`)],
    [{ [key]: ws.zeros([41], { device }) }, 'ERR_INVALID_ARGUMENT', /shape of state.* to be \[40\], got \[41\]/],
    [{ [key]: ws.zeros([40], { dtype: 'int32', device }) }, 'ERR_INVALID_ARGUMENT', /dtype of state.*got 'int32'/],
    [{ [key]: [1, 2] }, 'ERR_INVALID_ARGUMENT', /got \[1, 2\]/],
    [{ [key]: gone }, 'ERR_DISPOSED', new RegExp(key)],
    [{ extra: scalar(1) }, 'ERR_INVALID_ARGUMENT', /unexpected keys.*extra/],
    [{ format_version: scalar(3, 'int32') }, 'ERR_BAD_CHECKPOINT', /format version 3.*upgrade/],
  ];
  const faults = {
    norm: faultsAt('running_var'),
    optimizer: [
      ...faultsAt('state.3.exp_avg_sq'),
      [{ frozen_steps: scalar([0, 7]) }, 'ERR_BAD_CHECKPOINT', /'frozen_steps' .*from 0 to 6, got 7/],
      [
        {
          betas: scalar([
            [0.5, 0.5],
            [0.5, 1],
          ]),
        },
        'ERR_BAD_CHECKPOINT',
        /'betas' .*got 1/,
      ],
      [{ step: scalar(-1) }, 'ERR_BAD_CHECKPOINT', /'step' .*got -1/],
      [{ loss_scale: scalar(0) }, 'ERR_BAD_CHECKPOINT', /'loss_scale' .*got 0/],
      [{ lr: scalar([0.1, NaN]) }, 'ERR_BAD_CHECKPOINT', /'lr' .*got NaN/],
      [{ lr: scalar([0.1]) }, 'ERR_INVALID_ARGUMENT', /'lr'\] to be \[2\], got \[1\]/],
    ],
  };
  for (const [module, list] of Object.entries(faults)) {
    for (const [change, code, message] of list) {
      const entries = Object.entries({ ...stateUnder(`${module}.`, saved), ...change });
      const state = Object.fromEntries(entries.filter(([, value]) => value !== undefined));
      assertThrows(t, () => model[module].loadStateDict(state), code, message);
    }
  }
  assertSameBits(t, await model.bits(), before);
  t.is(model.optimizer.paramGroups[0].lr, 0.02);
});
