// A list that is passed again keeps its table on the device, which must never show.
import { mock } from 'node:test';
import * as ws from 'warpstep';
import { native } from '../../dist/runtime/addon.js';
import { assertClose, assertInvalid, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { castValues } from '../reference/cast.mjs';

const COUNT = 40;
const many = (device, value, dtype) => Array.from({ length: COUNT }, () => ws.full([3], value, { dtype, device }));
const repeat = (action) => [1, 2, 3, 4].forEach((turn) => action(turn));
const statesOf = (device) => {
  const [grads, ms, vs] = [1, 0, 0].map((value) => many(device, value));
  return many(device, 0).map((value, i) => ({ value, grad: grads[i], m: ms[i], v: vs[i] }));
};

deviceTest('a list that keeps coming is sent to the device no more, even in a new array', async (t, device) => {
  const [states, flag] = [statesOf(device), ws.zeros([], { dtype: 'int32', device })];
  const halves = many(device, 0, 'float16');
  const step = (step) => {
    const values = states.map(({ value }) => value);
    ws.checkFinite(values, flag);
    ws.adamStep(
      states.map((state) => ({ ...state })),
      { step, lr: 0.25, skipIf: flag },
    );
    ws.copyMany(values, halves);
  };
  repeat(step);
  const spies = ['createList', 'createAdamTable'].map((name) => mock.method(native, name).mock);
  repeat((turn) => step(4 + turn));
  t.deepEqual(
    spies.map((spy) => spy.callCount()),
    [0, 0],
  );
  mock.restoreAll();
  for (const half of halves) assertSame(t, await half.read(), [-2, -2, -2]);
});

deviceTest('a change to a repeated list is followed, and checked', async (t, device) => {
  const states = statesOf(device);
  const step = (step) => ws.adamStep(states, { step, lr: 0.25 });
  repeat(step);
  const replaced = states[7].value;
  states[7].value = ws.zeros([3], { device });
  repeat((turn) => step(4 + turn));
  assertClose(t, [...(await replaced.read()), ...(await states[7].value.read())], Array(6).fill(-1));
  const { m } = states[9];
  states[9].m = states[8].m;
  assertInvalid(t, () => step(9), /states\[8\].m and states\[9\].m overlap/);
  states[9].m = m;
  // Its memory lives on in another view.
  const alias = m.reshape([3]);
  m.dispose();
  assertThrows(t, () => step(9), 'ERR_DISPOSED', /states\[9\].m/);
  alias.dispose();
});

deviceTest('a repeated list still announces its writes, and may be captured', async (t, device) => {
  const [sources, values] = [many(device, 1), many(device, 1, 'float16')];
  const optimizer = new ws.FusedAdam(values.map((value) => ws.parameter(value)));
  repeat(() => ws.copyMany(sources, values));
  optimizer.step();
  const graph = ws.Graph.capture(() => ws.copyMany(sources, values), device);
  for (const [value, write] of [
    [7, () => ws.copyMany(sources, values)],
    [9, () => graph.replay()],
  ]) {
    sources[5].fill(value);
    write();
    optimizer.step();
    assertSame(t, await values[5].read(), [value, value, value]);
  }
});

deviceTest('a repeated list that goes through copies makes them anew each time', async (t, device) => {
  const pair = [many(device, 1), many(device, 2)];
  const swap = () => ws.copyMany(pair.flat(), pair.toReversed().flat());
  repeat(swap);
  swap();
  assertSame(t, [...(await pair[0][3].read()), ...(await pair[1][3].read())], [2, 2, 2, 1, 1, 1]);
});

deviceTest('a repeated list keeps no memory once its tensors are disposed', async (t, device) => {
  const flag = ws.zeros([], { dtype: 'int32', device });
  const allocated = async () => {
    await ws.synchronize(device);
    return ws.memoryStats(device).allocatedBytes;
  };
  const before = await allocated();
  ws.scope(() => {
    const tensors = many(device, 1);
    repeat(() => ws.checkFinite(tensors, flag));
  });
  t.true((await allocated()) <= before);
});

deviceTest('copyMany casts between all dtypes of 1 and 2 bytes, in whole chunks and around them', async (t, device) => {
  const floats = ['float8_e5m2', 'float16', 'bfloat16'];
  const pairs = [...floats.flatMap((from) => floats.map((to) => [from, to])), ['int8', 'int16'], ['uint8', 'uint8']];
  const cases = pairs.flatMap(([from, to]) =>
    [
      [0, 0],
      [4, 0],
      [0, 1],
    ].map(([fromOffset, toOffset]) => {
      const values = castValues(
        Array.from({ length: 4099 }, (_, i) => (i % 97) + (floats.includes(from) ? 0.3 : 0)),
        from,
      );
      const source = ws.zeros([4099 + fromOffset], { dtype: from, device }).slice(0, fromOffset);
      const destination = ws.zeros([4099 + toOffset], { dtype: to, device }).slice(0, toOffset);
      return { source: source.write(Float64Array.from(values)), destination, expected: castValues(values, to) };
    }),
  );
  ws.copyMany(
    cases.map(({ source }) => source),
    cases.map(({ destination }) => destination),
  );
  for (const { source, destination, expected } of cases)
    assertSame(t, await destination.read('float64'), expected, `${source.dtype} to ${destination.dtype}`);
});
