// Ops on more than the host could check. Repeating a small block lets the reference run on that block alone.
import * as ws from 'warpstep';
import { randomGradient } from '../helpers/adam-cases.mjs';
import { assertClose } from '../helpers/assertions.mjs';
import { gpuTest, largeGpuTest } from '../helpers/devices.mjs';
import { focalTolerance, LOSSES, randomFocal } from '../helpers/focal-cases.mjs';
import { assertPeriodic, periodic } from '../helpers/periodic.mjs';
import { Random } from '../helpers/random.mjs';
import { adamUpdate, gradientNorm } from '../reference/adam.mjs';
import { batchNormBackward, batchNormForward, countPerChannel } from '../reference/batch-norm.mjs';
import { castValues, epsilon } from '../reference/cast.mjs';

/** Enough that every block of a capped grid takes several turns. */
const MANY = 81_921_280;
/** Past 2^31, where 32-bit indices overflow. */
const HUGE = 2_359_332_864;
/** It divides both. */
const ADAM_PERIOD = 64_001;

/** `body` gets (t, device, elements). It is synchronous, so that a scope frees its tensors even if it fails. */
function atBothSizes(title, body) {
  const over = (elements) => (t, device) => ws.scope(() => void body(t, device, elements));
  gpuTest(`${title}, ${MANY} elements`, over(MANY));
  largeGpuTest(`${title}, ${HUGE} elements`, over(HUGE));
}

function adamBlock(dtype) {
  const random = new Random();
  const zeros = new Float64Array(ADAM_PERIOD);
  const grad = randomGradient(random, ADAM_PERIOD, dtype);
  const start = { value: random.values(ADAM_PERIOD, dtype), grad, m: zeros, v: zeros };
  return { ...start, expected: adamUpdate(start, { step: 1, lr: 0.1 }) };
}

function assertAdamRepeats(t, tensors, expected) {
  for (const [label, tensor] of Object.entries(tensors)) {
    const error = 16 * epsilon('float32');
    assertPeriodic(t, tensor, expected[label], { rtol: error + epsilon(tensor.dtype) / 2, atol: error / 10, label });
  }
}

atBothSizes('adamStep updates everything', (t, device, elements) => {
  const block = adamBlock('float32');
  const [value, grad, m, v] = ['value', 'grad', 'm', 'v'].map((key) => periodic(block[key], [elements], { device }));
  ws.adamStep([{ value, grad, m, v }], { step: 1, lr: 0.1 });
  assertAdamRepeats(t, { value, m, v }, block.expected);
});

atBothSizes('FusedAdam skips, updates and zeroes float16', (t, device, elements) => {
  const block = adamBlock('float16');
  const [value, grad] = ['value', 'grad'].map((key) => periodic(block[key], [elements], { dtype: 'float16', device }));
  const optimizer = new ws.FusedAdam([{ value, grad }], { lr: 0.1 });
  t.teardown(() => optimizer.dispose());
  const flag = ws.zeros([1], { dtype: 'int32', device });
  grad.slice(0, -1).fill(NaN);
  ws.checkFinite([grad], flag);
  optimizer.step();
  grad.slice(0, -1).fill(block.grad.at(-1));
  optimizer.step();

  const state = optimizer.stateDict();
  const counts = [flag, state.skipped_steps, state.step].map((count) => count.readSync()[0]);
  t.deepEqual(counts, [1, 1, 1]);
  const norm = gradientNorm([block.grad]) * Math.sqrt(elements / ADAM_PERIOD);
  assertClose(t, state.grad_norm.readSync(), [norm], { rtol: Math.sqrt(ADAM_PERIOD) * epsilon('float32') });
  assertAdamRepeats(t, { value, m: state['state.0.exp_avg'], v: state['state.0.exp_avg_sq'] }, block.expected);
  optimizer.zeroGrad();
  assertPeriodic(t, grad, block.m, { atol: 2 ** -25, label: 'grad' });
});

for (const [kind, rows, classes] of [
  ['sigmoid', 101, 80],
  ['sigmoid', 101, 91],
  ['softmax', 101, 10],
  ['softmax', 101, 1000],
  ['softmax', 101, 1027],
  ['softmax', 11, 50_257],
  ['softmax', 11, 70_001],
]) {
  atBothSizes(`${kind} focal loss over ${classes} classes`, (t, device, elements) => {
    const { loss: lossOf, withGrad, reference } = LOSSES[kind];
    const repeats = Math.ceil(elements / (rows * classes));
    const block = randomFocal(kind, { rows, classes });
    const values = castValues(block.logits, 'float16');
    const logits = periodic(values, [repeats * rows, classes], { dtype: 'float16', device });
    const labels = periodic(block.labels, [repeats * rows], { dtype: 'int32', device });
    const expected = reference(values, block.labels, classes, { reduction: 'none', gradOutput: 1024 });
    const tolerance = (dtype) => focalTolerance(dtype, { range: 12, terms: values.length });

    const losses = lossOf(logits, labels, { reduction: 'none' });
    assertPeriodic(t, losses, expected.loss, { ...tolerance('float32'), label: 'losses' });
    const { loss, grad } = withGrad(logits, labels, { reduction: 'sum', gradOutput: 1024, out: logits });
    assertPeriodic(t, grad, expected.grad, { ...tolerance('float16'), label: 'grad' });
    assertClose(t, loss.readSync(), [repeats * expected.loss.reduce((a, b) => a + b)], tolerance('float32'));
  });
}

for (const [layout, shape] of Object.entries({
  'even planes': [3, 15, 32, 36],
  'odd planes': [3, 15, 33, 35],
  'channels-last': [1009, 24],
})) {
  atBothSizes(`batch norm over ${layout}`, (t, device, elements) => {
    const random = new Random();
    const x = random.values(countPerChannel(shape) * shape[1], 'float16', { mean: 1, std: 2 });
    // dy follows x, so that neither of the parameters' gradients cancels.
    const dy = castValues(
      x.map((value) => value / 2 + random.normal()),
      'float16',
    );
    const forward = batchNormForward(x, shape);
    const backward = batchNormBackward(dy, shape, forward);

    const repeats = Math.ceil(elements / x.length);
    const hugeShape = shape.with(0, repeats * shape[0]);
    const [input, gradOutput] = [x, dy].map((block) => periodic(block, hugeShape, { dtype: 'float16', device }));
    const layer = new ws.SyncBatchNorm(shape[1], { device, momentum: 1 });
    t.teardown(() => layer.dispose());
    const { output, saved } = layer.forward(input);
    const dx = layer.backward(gradOutput, saved);

    const sumError = (Math.sqrt(countPerChannel(hugeShape)) / 4) * epsilon('float32');
    const tolerance = { rtol: epsilon('float16') / 2 + sumError, atol: 4 * sumError };
    assertPeriodic(t, output, forward.output, { ...tolerance, label: 'output' });
    assertPeriodic(t, dx, backward.inputGrad, { ...tolerance, label: 'dx' });
    const tables = {
      mean: [layer.runningMean, forward.mean],
      variance: [layer.runningVar, forward.variance],
      weightGrad: [layer.weight.grad, backward.weightGrad.map((sum) => repeats * sum)],
      biasGrad: [layer.bias.grad, backward.biasGrad.map((sum) => repeats * sum)],
    };
    for (const [label, [tensor, expected]] of Object.entries(tables)) {
      assertClose(t, tensor.readSync(), expected, { rtol: sumError, label });
    }
  });
}
