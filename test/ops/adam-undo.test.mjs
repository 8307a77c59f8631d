// apex's protocol: step what can be stepped, mark an overflow, and undo.
import * as ws from 'warpstep';
import { assertAdamState, assertStepped, randomEntry } from '../helpers/adam-cases.mjs';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { assertFencesIntact, assertSameBits, bitsOf } from '../helpers/kernels.mjs';
import { Random } from '../helpers/random.mjs';
import { adamUpdate, VARIANTS } from '../reference/adam.mjs';
import { castValues, FLOAT_DTYPES } from '../reference/cast.mjs';

const OPTIONS = { step: 2, lr: 0.1 };
/** A step's roundings and its inverse's. */
const THERE_AND_BACK = { roundings: 32 };
const newFlag = (device, value = 0) => ws.full([1], value, { dtype: 'int32', device });
const valueDTypeFor = (gradDType) => (gradDType === 'float64' ? 'float64' : 'float32');

/** Puts gradients in an entry, from a map of positions to values. */
function setGradients({ arrays, tensors }, changes) {
  tensors.grad.write(Float64Array.from(Object.assign(arrays.grad, changes)));
}

for (const variant of VARIANTS) {
  deviceTest(`${variant}: an undo restores every element`, async (t, device) => {
    const options = { ...OPTIONS, variant, gradScale: 8, weightDecay: variant === 'adam' ? 0 : 0.05 };
    const random = new Random();
    const entries = FLOAT_DTYPES.flatMap((gradDType) =>
      [{ size: 4096 }, { size: 2051, offsets: { value: 1, grad: 3 } }, { size: 0 }].map((spec) =>
        randomEntry(random, device, { ...spec, gradDType, dtype: valueDTypeFor(gradDType) }, options.gradScale),
      ),
    );
    const states = entries.map(({ tensors }) => tensors);
    ws.reversibleAdamStep(states, options);
    for (const entry of entries) await assertStepped(t, entry, options);
    ws.undoAdamStep(states, options);
    for (const { tensors, arrays, label } of entries) {
      await assertAdamState(t, tensors, arrays, { ...THERE_AND_BACK, label });
      await assertFencesIntact(t, Object.values(tensors), label);
    }
  });
}

for (const gradDType of FLOAT_DTYPES) {
  deviceTest(`${gradDType}: overflowed elements are left alone and marked, in their entry only`, async (t, device) => {
    const squareOverflows = { float64: 1e200, float16: -Infinity }[gradDType] ?? 2 ** 70;
    const overflows = { 5: NaN, 2047: Infinity, 4100: squareOverflows };
    const positions = Object.keys(overflows).map(Number);
    for (const copyDType of ['float16', 'bfloat16', 'float8_e5m2']) {
      for (const offsets of [{}, { grad: 1, copy: 1 }]) {
        const random = new Random();
        const spec = { size: 4101, dtype: valueDTypeFor(gradDType), gradDType, copyDType, offsets };
        const [clean, spoilt] = [randomEntry(random, device, spec), randomEntry(random, device, spec)];
        const { tensors, arrays, label } = spoilt;
        const assertLeftAlone = async () => {
          const pick = (values) => positions.map((position) => values[position]);
          for (const key of ['value', 'm', 'v']) assertSame(t, pick(await tensors[key].read()), pick(arrays[key]), key);
        };
        setGradients(spoilt, overflows);
        const flag = newFlag(device);
        ws.reversibleAdamStep([clean.tensors, tensors], { ...OPTIONS, flag });

        t.is(await flag.item(), 1);
        await assertStepped(t, clean, OPTIONS);
        const expected = adamUpdate(arrays, OPTIONS);
        for (const key in expected) for (const position of positions) expected[key][position] = arrays[key][position];
        await assertAdamState(t, tensors, expected, { label });
        await assertLeftAlone();
        assertSame(t, await tensors.copy.read(), castValues(await tensors.value.read(), copyDType).with(0, Infinity));

        ws.undoAdamStep([tensors], { ...OPTIONS, onlyIf: flag });
        await assertAdamState(t, tensors, arrays, { ...THERE_AND_BACK, label });
        await assertLeftAlone();
      }
    }
  });
}

deviceTest('the marker lands after the ordinary writes, whichever chunk overflows', async (t, device) => {
  const size = 300 * 2048;
  for (const position of [0, 1, 2048, size - 1]) {
    const [value, m, v, grad] = [0, 0, 0, 1].map((level) => ws.full([size], level, { device }));
    const copy = ws.zeros([size], { dtype: 'float8_e5m2', device });
    grad.slice(0, position, position + 1).fill(NaN);
    ws.reversibleAdamStep([{ value, m, v, grad, copy }], OPTIONS);
    const [marker, next] = await copy.slice(0, 0, 2).read();
    t.true(marker === Infinity && Number.isFinite(next), `${marker}, ${next} with a NaN at ${position}`);
  }
});

deviceTest('it is the scaled gradient that must be finite', async (t, device) => {
  for (const [gradient, gradScale, expected] of [
    [2 ** 70, 2 ** 20, 0],
    [2 ** 50, 2 ** -20, 1],
  ]) {
    const [entry, flag] = [randomEntry(new Random(), device, { size: 8 }), newFlag(device)];
    setGradients(entry, { 3: gradient });
    ws.reversibleAdamStep([entry.tensors], { ...OPTIONS, gradScale, flag });
    t.is(await flag.item(), expected);
  }
});

deviceTest('a clean step leaves the flag as it was, and a clear flag stops the undo', async (t, device) => {
  for (const level of [0, 1]) {
    const [entry, flag] = [randomEntry(new Random(), device, { size: 9 }), newFlag(device, level)];
    ws.reversibleAdamStep([entry.tensors], { ...OPTIONS, flag });
    t.is(await flag.item(), level);
    await assertStepped(t, entry, OPTIONS);
    const stepped = await bitsOf(entry.tensors);
    ws.undoAdamStep([entry.tensors], { ...OPTIONS, onlyIf: flag.fill(0) });
    assertSameBits(t, await bitsOf(entry.tensors), stepped);
  }
});

deviceTest('undoing the first step never leaves v below 0', async (t, device) => {
  const { tensors } = randomEntry(new Random(), device, { size: 4096 });
  tensors.v.fill(0);
  ws.reversibleAdamStep([tensors], { step: 1 });
  // Less than the step put in, as rounding may leave it.
  ws.mul(tensors.v, 1 - 2 ** -20, { out: tensors.v });
  ws.undoAdamStep([tensors], { step: 1 });
  t.true((await tensors.v.read()).every((value) => value === 0));
});

deviceTest('a step with no inverse is refused', async (t, device) => {
  const { tensors } = randomEntry(new Random(), device, { size: 4 });
  const before = await bitsOf(tensors);
  for (const run of [ws.reversibleAdamStep, ws.undoAdamStep]) {
    const attempt = (options) => () => run([tensors], { step: 1, ...options });
    assertInvalid(t, attempt({ betas: [0, 0.9] }), /a beta of 0 has no inverse/);
    assertInvalid(t, attempt({ betas: [0.9, 0] }), /a beta of 0 has no inverse/);
    assertInvalid(t, attempt({ variant: 'adam', weightDecay: 0.1 }), /'adam' and weightDecay has no inverse/);
    assertInvalid(t, attempt({ lr: 0.5, weightDecay: 2 }), /has no inverse/);
  }
  assertSameBits(t, await bitsOf(tensors), before);
});

deviceTest('the whole protocol replays as a graph: all shards commit, or all roll back', async (t, device) => {
  const size = 2050;
  const random = new Random();
  const shards = [0, 1, 2].map(() => randomEntry(random, device, { size }));
  const gathered = ws.zeros([3 * size], { dtype: 'float8_e5m2', device });
  const model = ws.zeros([3 * size], { dtype: 'float16', device });
  const states = shards.map(({ tensors }, i) => ({ ...tensors, copy: gathered.slice(0, i * size, (i + 1) * size) }));
  const flag = newFlag(device);
  const options = { ...OPTIONS, step: ws.full([], OPTIONS.step, { device }) };
  const protocol = ws.Graph.capture(() => {
    ws.reversibleAdamStep(states, options);
    ws.checkFinite([gathered], flag, { stride: size, clear: true });
    ws.undoAdamStep(states, { ...options, onlyIf: flag });
    ws.copyMany([gathered], [model], { skipIf: flag });
  }, device);

  setGradients(shards[2], { 2049: Infinity });
  protocol.replay();
  t.is(await flag.item(), 1);
  assertSame(t, await model.read(), Array(3 * size).fill(0));
  for (const { tensors, arrays } of shards) await assertAdamState(t, tensors, arrays, THERE_AND_BACK);

  setGradients(shards[2], { 2049: 1 });
  protocol.replay();
  t.is(await flag.item(), 0);
  const published = [];
  for (const { tensors, arrays } of shards) {
    await assertAdamState(t, tensors, adamUpdate(arrays, OPTIONS), { roundings: 48 });
    published.push(...castValues(await tensors.value.read(), 'float8_e5m2'));
  }
  assertSame(t, await model.read(), published);
  protocol.dispose();
});

for (const dtype of ['float32', 'float64']) {
  deviceTest(`${dtype}: undoing a first step leaves moments of exactly 0`, async (t, device) => {
    const shape = [2051];
    const [value, m, v] = [1, 0, 0].map((fill) => ws.full(shape, fill, { dtype, device }));
    const states = [{ value, m, v, grad: ws.randn(shape, { dtype, device, seed: 1 }) }];
    const options = { step: 1, gradScale: 3 };
    ws.reversibleAdamStep(states, options);
    t.not((await v.read())[0], 0);
    ws.undoAdamStep(states, options);
    for (const moment of [m, v]) assertSame(t, await moment.read(), new Float64Array(shape[0]));
  });

  deviceTest(`${dtype}: an infinite value stays so through a step and its undo`, async (t, device) => {
    for (const variant of VARIANTS) {
      for (const weightDecay of variant === 'adam' ? [0] : [0, 0.1]) {
        const infinities = [Infinity, -Infinity];
        const [grad, m, v] = [0.5, 0, 0].map((fill) => ws.full([2], fill, { dtype, device }));
        const value = ws.tensor(infinities, { dtype, device });
        for (const action of [ws.adamStep, ws.reversibleAdamStep, ws.undoAdamStep]) {
          action([{ value, grad, m, v }], { ...OPTIONS, variant, weightDecay });
          assertSame(t, await value.read(), infinities, `${action.name}, ${variant}, decay ${weightDecay}`);
        }
      }
    }
  });
}
