import fc from 'fast-check';
import * as ws from 'warpstep';
import { ADAM_SETTINGS, ADAM_SIZES, assertStepped, randomEntry } from '../helpers/adam-cases.mjs';
import { assertClose, assertInvalid, assertRejects } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { ALIGNED, assertSameBits, bitsOf } from '../helpers/kernels.mjs';
import { boundarySize, checkProperty } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { VARIANTS } from '../reference/adam.mjs';
import { FLOAT_DTYPES } from '../reference/cast.mjs';

const COPY_DTYPES = [undefined, 'float16', 'bfloat16', 'float8_e5m2'];
const ARRAYS = ['value', 'grad', 'm', 'v', 'copy'];
const STEPS = { adamStep: ws.adamStep, reversibleAdamStep: ws.reversibleAdamStep };

async function checkStep(t, device, run, specs, given, seed = 1) {
  const decayIsRefused = run === ws.reversibleAdamStep && given.variant === 'adam';
  const options = decayIsRefused ? { ...given, weightDecay: 0 } : given;
  const random = new Random(seed);
  const entries = specs.map((spec) => randomEntry(random, device, spec, options.gradScale));
  run(
    entries.map(({ tensors }) => tensors),
    options,
  );
  for (const entry of entries) await assertStepped(t, entry, options);
}

for (const [name, run] of Object.entries(STEPS)) {
  deviceTest(`${name}: every combination of dtypes, in one call`, (t, device) => {
    const specs = FLOAT_DTYPES.flatMap((dtype) =>
      FLOAT_DTYPES.flatMap((gradDType) =>
        COPY_DTYPES.map((copyDType) => ({ size: 2048 + 13, dtype, gradDType, copyDType })),
      ),
    );
    specs.push({ size: 2049, dtype: 'float32', stateDType: 'float64' });
    return checkStep(t, device, run, specs, { step: 3, lr: 0.1, gradScale: 3 });
  });

  deviceTest(`${name}: every size, and each array unaligned in turn`, async (t, device) => {
    const placements = [...ARRAYS.map((key) => ({ [key]: 1 })), { value: 3, grad: 3, m: 3, v: 3, copy: 3 }];
    for (const [index, gradDType] of FLOAT_DTYPES.entries()) {
      const dtypes = { dtype: index === 0 ? 'float64' : 'float32', gradDType, copyDType: COPY_DTYPES[1 + (index % 3)] };
      const specs = [
        ...ADAM_SIZES.map((size) => ({ size })),
        ...placements.map((offsets) => ({ size: 2051, offsets })),
      ];
      const typed = specs.map((spec) => ({ ...spec, ...dtypes }));
      await checkStep(t, device, run, typed, { step: 1, lr: 0.1, weightDecay: 0.05, variant: VARIANTS[index] });
    }
  });
}

const offset = fc.constantFrom(ALIGNED, ALIGNED, ALIGNED, ALIGNED, 1, 2, 4);
const ENTRY = fc.record({
  size: boundarySize({ min: 0, max: 4097 }),
  dtype: fc.constantFrom(...FLOAT_DTYPES),
  gradDType: fc.constantFrom(...FLOAT_DTYPES),
  copyDType: fc.constantFrom(...COPY_DTYPES),
  offsets: fc.record(Object.fromEntries(ARRAYS.map((key) => [key, offset]))),
});

deviceTest('random entries and settings match the reference', (t, device) =>
  checkProperty(
    t,
    {
      name: fc.constantFrom(...Object.keys(STEPS)),
      specs: fc.array(ENTRY, { minLength: 1, maxLength: 4 }),
      settings: ADAM_SETTINGS,
      step: fc.constantFrom(1, 2, 50, 1e6),
      gradScale: fc.constantFrom(1, 0.3, 1024),
      seed: fc.nat(),
    },
    (t, { name, specs, settings, seed, ...scalars }) =>
      checkStep(t, device, STEPS[name], specs, { ...settings, ...scalars }, seed),
    { runs: 80 },
  ),
);

deviceTest('sizes [4, 0], no entries, and thousands of entries', async (t, device) => {
  ws.adamStep([], { step: 1 });
  await checkStep(t, device, ws.adamStep, [{ size: 4 }, { size: 0 }], { step: 1 });
  const whole = randomEntry(new Random(), device, { size: 3000 * 7, copyDType: 'float16' });
  const part = (index) => ARRAYS.map((key) => [key, whole.tensors[key].slice(0, 7 * index, 7 * (index + 1))]);
  ws.adamStep(
    Array.from({ length: 3000 }, (_, index) => Object.fromEntries(part(index))),
    { step: 1, lr: 0.1 },
  );
  await assertStepped(t, whole, { step: 1, lr: 0.1 });
});

deviceTest('1 - beta is worked out in float64', async (t, device) => {
  const [value, m, v] = [0, 0, 0].map(() => ws.zeros([1], { device }));
  ws.adamStep([{ value, m, v, grad: ws.full([1], 1, { device }) }], { step: 1, lr: 1, betas: [0.99999, 0.9999999] });
  assertClose(t, [await m.item(), await v.item(), await value.item()], [1e-5, 1e-7, -1]);
});

deviceTest('betas of 0 keep only the latest gradient', (t, device) =>
  checkStep(t, device, ws.adamStep, [{ size: 9 }], { step: 2, lr: 0.1, betas: [0, 0] }),
);

deviceTest('step, lr and gradScale may be tensors, which each replay reads anew', async (t, device) => {
  const entry = randomEntry(new Random(), device, { size: 100, dtype: 'float64' });
  const step = ws.zeros([], { dtype: 'int64', device });
  const [lr, gradScale] = [ws.zeros([1], { dtype: 'float64', device }), ws.zeros([], { device })];
  const frozen = () => ws.Graph.capture(() => ws.adamStep([entry.tensors], { step: 1 }), device);
  assertInvalid(t, frozen, /a number as step/);
  const graph = ws.Graph.capture(() => ws.adamStep([entry.tensors], { step, lr, gradScale }), device);
  for (const options of [
    { step: 1, lr: 0.1, gradScale: 2 },
    { step: 7, lr: 0.03, gradScale: 0.5 },
  ]) {
    for (const [key, tensor] of Object.entries({ step, lr, gradScale })) tensor.fill(options[key]);
    graph.replay();
    await assertStepped(t, entry, options);
    for (const key of ['value', 'm', 'v']) entry.arrays[key] = await entry.tensors[key].read();
  }
  graph.dispose();
});

deviceTest('skipIf skips the whole step when set, and stays as it is', async (t, device) => {
  const entry = randomEntry(new Random(), device, { size: 2050, copyDType: 'float16' });
  const before = await bitsOf(entry.tensors);
  const skipIf = ws.full([1], 1, { dtype: 'int32', device });
  ws.adamStep([entry.tensors], { step: 1, skipIf });
  assertSameBits(t, await bitsOf(entry.tensors), before);
  t.is(await skipIf.item(), 1);
  ws.adamStep([entry.tensors], { step: 1, skipIf: skipIf.fill(0) });
  await assertStepped(t, entry, { step: 1 });
});

deviceTest('a step of 0 on the device is reported, and changes nothing', async (t, device) => {
  const { tensors } = randomEntry(new Random(), device, { size: 5 });
  const before = await bitsOf(tensors);
  ws.adamStep([tensors], { step: ws.zeros([], { dtype: 'int32', device }) });
  await assertRejects(t, ws.synchronize(device), 'ERR_INVALID_ARGUMENT', /step to be at least 1, got 0/);
  assertSameBits(t, await bitsOf(tensors), before);
});

deviceTest('bad arguments are named, and change nothing', async (t, device) => {
  const random = new Random();
  const [first, second] = [0, 1].map(() => randomEntry(random, device, { size: 4 }).tensors);
  const before = await bitsOf(first);
  const zeros = (size, dtype) => ws.zeros([size], { dtype, device });
  const withState = (change) => () => ws.adamStep([first, { ...second, ...change }], { step: 1 });
  const withOptions = (options) => () => ws.adamStep([first], { step: 1, ...options });
  assertInvalid(t, () => ws.adamStep(first, { step: 1 }), /^adamStep: expected states to be an array/);
  assertInvalid(t, withState({ grad: zeros(5) }), /shape of states\[1\].grad to be \[4\], got \[5\]/);
  assertInvalid(t, withState({ m: zeros(4, 'float16') }), /dtype of states\[1\].m .*got 'float16'/);
  assertInvalid(t, withState({ value: zeros(4, 'float64') }), /dtype of states\[1\].m to be float64/);
  assertInvalid(t, withState({ copy: zeros(4, 'int8') }), /dtype of states\[1\].copy .*got 'int8'/);
  assertInvalid(t, withState({ v: undefined }), /states\[1\].v .*got undefined/);
  assertInvalid(t, withState({ value: zeros(8).slice(0, 0, 8, 2) }), /states\[1\].value to be contiguous/);
  assertInvalid(t, withState({ m: first.v }), /overlap in memory/);
  assertInvalid(t, withOptions({ step: undefined }), /step .*at least 1, got undefined/);
  assertInvalid(t, withOptions({ step: 0 }), /step .*got 0/);
  assertInvalid(t, withOptions({ gradScale: 0 }), /gradScale .*above 0, got 0/);
  assertInvalid(t, withOptions({ skipIf: zeros(1) }), /dtype of skipIf to be int32/);
  assertInvalid(t, withOptions({ flag: zeros(1, 'int32') }), /unknown option 'flag'/);
  assertSameBits(t, await bitsOf(first), before);
});
