import fc from 'fast-check';
import * as ws from 'warpstep';
import { ADAM_SETTINGS, ADAM_SIZES, AdamPair, parameterOf, trainingBits } from '../helpers/adam-cases.mjs';
import { assertClose, assertInvalid, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { ALIGNED, assertFencesIntact, assertSameBits, bitsOf } from '../helpers/kernels.mjs';
import { boundarySize, checkProperty } from '../helpers/properties.mjs';
import { VARIANTS } from '../reference/adam.mjs';
import { castValues, epsilon, FLOAT_DTYPES } from '../reference/cast.mjs';

const ALL_DTYPE_PAIRS = FLOAT_DTYPES.flatMap((dtype) => FLOAT_DTYPES.map((gradDType) => ({ dtype, gradDType })));

async function checkSteps(t, pair, steps = 2) {
  for (let step = 0; step < steps; step++) pair.step();
  await pair.assertAgree(t);
  pair.optimizer.dispose();
}

for (const variant of VARIANTS) {
  deviceTest(`${variant} follows the reference for 20 steps, with and without bias correction`, async (t, device) => {
    const specs = FLOAT_DTYPES.map((dtype) => ({ size: 67, dtype }));
    for (const biasCorrection of [true, false]) {
      const options = { variant, biasCorrection, lr: 0.02, eps: 0.01, weightDecay: 0.05 };
      await checkSteps(t, new AdamPair(device, specs, options), 20);
    }
  });
}

for (const dtype of FLOAT_DTYPES) {
  deviceTest(`${dtype}: sizes around vectors and chunks, empty ones too`, (t, device) => {
    const specs = [...ADAM_SIZES, 50_001].map((size) => ({ size, dtype }));
    return checkSteps(t, new AdamPair(device, specs));
  });
}

for (const Optimizer of [ws.FusedAdam, ws.ShardedAdam]) {
  deviceTest(`${Optimizer.name}: dtypes and alignment may differ from one parameter to the next`, (t, device) => {
    const placements = [{}, { offset: 1 }, { offset: 3, gradOffset: ALIGNED }, { gradOffset: 1 }];
    const specs = placements.flatMap((place) => ALL_DTYPE_PAIRS.map((dtypes) => ({ size: 2059, ...dtypes, ...place })));
    return checkSteps(t, new AdamPair(device, specs, { lr: 0.1, lossScale: 64 }, { Optimizer }));
  });

  deviceTest(`${Optimizer.name}: each group has its own settings, and an lr that can change`, async (t, device) => {
    const groups = [{ lr: 0.1, weightDecay: 0.05 }, {}, { betas: [0.5, 0.75], eps: 0.1 }];
    const specs = [0, 0, 1, 2].map((group) => ({ size: 2050, dtype: 'float64', group }));
    const pair = new AdamPair(device, specs, { lr: 0.02, weightDecay: 0.01 }, { Optimizer, groups });
    const rates = () => pair.optimizer.paramGroups.map(({ lr }) => lr);
    t.deepEqual(rates(), [0.1, 0.02, 0.02]);
    pair.step();
    pair.optimizer.paramGroups[1].lr = groups[1].lr = 0.3;
    t.deepEqual(rates(), [0.1, 0.3, 0.02]);
    await checkSteps(t, pair);
  });

  deviceTest(`${Optimizer.name}: a master gathers small updates, and yields to a user's write`, async (t, device) => {
    for (const dtype of ['float16', 'bfloat16']) {
      const parameter = parameterOf(device, Array(2051).fill(1), 1, dtype);
      // A constant gradient moves a value by lr, here too little to survive rounding.
      const lr = epsilon(dtype) / 16;
      const optimizer = new Optimizer([parameter], { lr });
      for (let step = 0; step < 35; step++) optimizer.step();
      assertSame(t, await parameter.value.read(), Array(2051).fill(1 - 32 * lr));
      parameter.value.slice(0, 0, 2051, 2).fill(-0.75);
      optimizer.step();
      const expected = Array.from({ length: 2051 }, (_, i) => (i % 2 === 0 ? -0.75 - lr : 1 - 36 * lr));
      assertClose(t, await optimizer.stateDict()['state.0.master'].read(), expected, { rtol: 36 * epsilon('float32') });
    }
  });

  deviceTest(`${Optimizer.name}: zeroGrad zeroes every gradient and nothing else`, async (t, device) => {
    const specs = ADAM_SIZES.flatMap((size, i) =>
      FLOAT_DTYPES.map((gradDType) => ({ size, gradDType, gradOffset: i % 2 ? ALIGNED : 1 + (i % 3) })),
    );
    const pair = new AdamPair(device, specs, {}, { Optimizer });
    const grads = pair.parameters.map(({ grad }) => grad);
    pair.step();
    const [before, gradsBefore] = [await trainingBits(pair.parameters, pair.optimizer), await bitsOf(grads)];
    pair.optimizer.zeroGrad();
    for (const grad of grads) assertSame(t, await grad.read(), Array(grad.size).fill(0));
    t.notDeepEqual(await bitsOf(grads), gradsBefore);
    await assertFencesIntact(t, grads);
    assertSameBits(t, await trainingBits(pair.parameters, pair.optimizer), before);
  });
}

const offset = fc.constantFrom(ALIGNED, ALIGNED, 1, 2, 4);
const PARAMETER = fc.record({
  size: boundarySize({ min: 0, max: 4097 }),
  dtype: fc.constantFrom(...FLOAT_DTYPES),
  gradDType: fc.constantFrom(...FLOAT_DTYPES),
  offset,
  gradOffset: offset,
});

deviceTest('random parameters and settings match the reference', (t, device) =>
  checkProperty(
    t,
    {
      specs: fc.array(PARAMETER, { minLength: 1, maxLength: 4 }),
      settings: ADAM_SETTINGS,
      lossScale: fc.constantFrom(1, 3, 1024),
      skipNonFinite: fc.boolean(),
      clips: fc.boolean(),
      sharded: fc.boolean(),
      seed: fc.nat(),
    },
    (t, { specs, settings, clips, sharded, seed, ...options }) => {
      // A little under the gradients' norm.
      const maxGradNorm = clips ? Math.sqrt(specs.reduce((total, { size }) => total + size, 1)) : undefined;
      const Optimizer = sharded ? ws.ShardedAdam : ws.FusedAdam;
      return checkSteps(t, new AdamPair(device, specs, { ...settings, ...options, maxGradNorm }, { Optimizer, seed }));
    },
    { runs: 60 },
  ),
);

deviceTest('it steps thousands of parameters, and leaves their gradients', async (t, device) => {
  const { value, grad } = parameterOf(device, Array(6000).fill(1), -2);
  const part = (tensor, i) => tensor.slice(0, 3 * i, 3 * i + 3);
  const parameters = Array.from({ length: 2000 }, (_, i) => ({ value: part(value, i), grad: part(grad, i) }));
  const optimizer = new ws.FusedAdam(parameters, { lr: 0.5 });
  optimizer.step();
  assertClose(t, await value.read(), Array(6000).fill(1.5));
  assertSame(t, await grad.read(), Array(6000).fill(-2));
  assertClose(t, [(await optimizer.stats()).gradNorm], [2 * Math.sqrt(6000)]);
});

deviceTest('an e5m2 gather rounds 16-bit values only, and does not freeze their masters', async (t, device) => {
  const parameters = ['float16', 'bfloat16', 'float32'].map((dtype) => parameterOf(device, [1, 1.3125, -2], 1, dtype));
  const optimizer = new ws.ShardedAdam(parameters, { lr: 0.01, gatherDType: 'float8_e5m2' });
  const tolerance = { rtol: 40 * epsilon('float32'), scale: 1 };
  for (let step = 0; step < 30; step++) optimizer.step();
  for (const { value } of parameters) value.slice(0, 2).fill(4);
  optimizer.step();
  const expected = [1 - 0.31, 1.3125 - 0.31, 4 - 0.01];
  for (const index of [0, 1]) {
    assertClose(t, await optimizer.fullStateDict()[`state.${index}.master`].read(), expected, tolerance);
    assertSame(t, await parameters[index].value.read(), castValues(expected, 'float8_e5m2'));
  }
  assertClose(t, await parameters[2].value.read(), expected, tolerance);
});

deviceTest('it outlives the scope that made it, and names what was disposed', async (t, device) => {
  const parameter = parameterOf(device, [1], 1);
  let optimizer;
  ws.scope(() => void (optimizer = new ws.FusedAdam([parameter], { lr: 0.25 })));
  optimizer.step();
  t.is(await optimizer.lossScale.item(), 1);
  parameter.grad.dispose();
  assertThrows(t, () => optimizer.step(), 'ERR_DISPOSED', /parameters\[0\].grad has been disposed/);
  optimizer.dispose();
  optimizer.dispose();
  assertThrows(t, () => optimizer.step(), 'ERR_DISPOSED', /the optimizer has been disposed/);
  assertClose(t, await parameter.value.read(), [0.75]);
});

deviceTest('bad arguments are named', (t, device) => {
  const zeros = (shape, dtype) => ws.zeros(shape, { dtype, device });
  const good = { value: zeros([2, 3]), grad: zeros([2, 3]) };
  const refusals = [
    [[], {}, /^FusedAdam: expected at least one parameter/],
    [[good.value], {}, /parameters\[0\].value .*got undefined/],
    [[{ ...good, grad: zeros([6]) }], {}, /shape of parameters\[0\].grad to be \[2, 3\], got \[6\]/],
    [[{ ...good, value: zeros([2, 3], 'int32') }], {}, /dtype of parameters\[0\].value .*got 'int32'/],
    [
      [{ ...good, value: zeros([3, 2]).transpose() }],
      {},
      /grad to have the strides of its value, \[1, 2\], got \[3, 1\]/,
    ],
    [[{ ...good, value: zeros([2, 4]).slice(1, 1) }], {}, /value to be contiguous.*got shape \[2, 3\] with strides/],
    [[good, { ...good, grad: zeros([2, 3]) }], {}, /parameters\[0\].value and parameters\[1\].value overlap/],
    [[{ parameters: [good] }, { parameters: [good] }], {}, /parameters\[1\].parameters\[0\] is .* again/],
    [[{ parameters: [good], frozen: 1 }], {}, /parameters\[0\].frozen .*got 1/],
    [[{ ...good, grad: good.value }], {}, /overlap in memory/],
    [[{ parameters: [good], variant: 'adam' }], {}, /unknown option 'variant' in parameters\[0\]/],
    [[good], { learningRate: 1 }, /unknown option 'learningRate'/],
    [[good], { gatherDType: 'float8_e5m2' }, /unknown option 'gatherDType'/],
    [[good], { lr: -1 }, /lr .*got -1/],
    [[good], { betas: [0.9, 1] }, /betas\[1\] .*below 1, got 1/],
    [[good], { betas: [0.9] }, /betas to be two numbers/],
    [[good], { variant: 'sgd' }, /variant .*'adamw'.*got 'sgd'/],
    [[good], { maxGradNorm: 0 }, /maxGradNorm .*above 0, got 0/],
    [[good], { lossScale: 0 }, /lossScale .*got 0/],
    [[good], { lossScale: 'auto' }, /lossScale .*'dynamic'.*got 'auto'/],
    [[good], { lossScale: { growthInterval: 0 } }, /lossScale.growthInterval .*got 0/],
    [[good], { lossScale: 'dynamic', skipNonFinite: false }, /dynamic lossScale needs skipNonFinite/],
  ];
  for (const [list, options, message] of refusals) assertInvalid(t, () => new ws.FusedAdam(list, options), message);
  assertInvalid(t, () => new ws.ShardedAdam([good], { gatherDType: 'int8' }), /^ShardedAdam: .*gatherDType.*'int8'/);
  const [group] = new ws.FusedAdam([good]).paramGroups;
  assertInvalid(t, () => (group.lr = NaN), /lr .*got NaN/);
  t.is(group.lr, 1e-3);
});

gpuTest('parameters on different devices are refused', (t, device) => {
  const parameters = [parameterOf(device, [1], 1), parameterOf('cpu', [1], 1)];
  assertInvalid(t, () => new ws.FusedAdam(parameters), /device of parameters\[1\].value .*got 'cpu'/);
});
