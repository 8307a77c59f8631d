// Every later release must open this file, so never write it again: add another beside it for a new format.
// It holds a SyncBatchNorm after two batches, and a FusedAdam after one skipped step and two on GRADIENTS.
import { fileURLToPath } from 'node:url';
import * as ws from 'warpstep';
import { parameterOf } from '../helpers/adam-cases.mjs';
import { assertClose, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { stateUnder } from '../helpers/small-model.mjs';

const PATH = fileURLToPath(new URL('../fixtures/checkpoint/version-1.safetensors', import.meta.url));
const GRADIENTS = { float16: [1, -2], bfloat16: [2, 4], float32: [-2, 4] };

deviceTest('a version 1 SyncBatchNorm loads and evaluates', async (t, device) => {
  const { tensors, metadata } = await ws.load(PATH, { device });
  t.deepEqual(metadata, { step: '3' });
  const norm = new ws.SyncBatchNorm(2, { device, eps: 0 });
  norm.loadStateDict(stateUnder('norm.', tensors));
  assertSame(t, await norm.runningMean.read(), [1.5, 3]);
  assertSame(t, await norm.runningVar.read(), [4.75, 18.25]);
  t.is(await norm.stateDict().num_batches_tracked.item(), 2);
  norm.training = false;
  const { output } = norm.forward(ws.tensor([[2.5, 4]], { device }));
  assertClose(t, await output.read(), [0.25 + 1.5 / Math.sqrt(4.75), -2 - 0.5 / Math.sqrt(18.25)]);
});

deviceTest('a version 1 FusedAdam loads and goes on', async (t, device) => {
  const { tensors } = await ws.load(PATH, { device });
  const parameters = Object.keys(GRADIENTS).map((dtype) => parameterOf(device, [0, 0], 0, dtype));
  const groups = [{ parameters: parameters.slice(0, 2) }, { parameters: parameters.slice(2) }];
  const optimizer = new ws.FusedAdam(groups, { betas: [0.5, 0.75], eps: 0, lossScale: { growthInterval: 3 } });
  optimizer.loadStateDict(stateUnder('optimizer.', tensors));
  parameters.forEach(({ value }, index) => value.copyFrom(tensors[`value${index}`]));
  t.like(await optimizer.stats(), { steps: 2, skippedSteps: 1, lossScale: 512 });
  t.deepEqual([optimizer.paramGroups[0].lr, optimizer.paramGroups[1].lr], [2 ** -13, 0.125]);

  for (const { grad } of parameters) grad.write(GRADIENTS[grad.dtype].map((g) => 512 * g));
  optimizer.step();
  t.like(await optimizer.stats(), { steps: 3, skippedSteps: 1, lossScale: 1024 });
  // Three steps on a constant g move a value by 3·lr, and leave m = g·7/8 and v = g²·37/64.
  const expected = {
    'state.0.master': [0.9996337890625, -1.9996337890625],
    'state.0.exp_avg': [0.875, -1.75],
    'state.0.exp_avg_sq': [0.578125, 2.3125],
    'state.1.master': [2.9996337890625, 0.4996337890625],
    'state.1.exp_avg': [1.75, 3.5],
    'state.1.exp_avg_sq': [2.3125, 9.25],
    'state.2.exp_avg': [-1.75, 3.5],
    'state.2.exp_avg_sq': [2.3125, 9.25],
  };
  const state = optimizer.stateDict();
  for (const [label, values] of Object.entries(expected)) assertClose(t, await state[label].read(), values, { label });
  assertSame(t, await parameters[0].value.read(), [0.99951171875, -2]);
  assertSame(t, await parameters[1].value.read(), [3, 0.5]);
  assertClose(t, await parameters[2].value.read(), [0.625, -1.375]);
});
