// An optimizer's state by parameter name, as PyTorch's Adam keeps it.
import * as ws from 'warpstep';
import { assertClose, assertInvalid } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { assertSameBits, bitsOf } from '../helpers/kernels.mjs';

const SAVED = {
  a: { exp_avg: [0.1, 0.2, 0.3, 0.4], exp_avg_sq: [0.5, 0.6, 0.7, 0.8], step: 7 },
  b: { exp_avg: [-4, -3, -2, -1], exp_avg_sq: [9, 8, 7, 6], step: 3 },
};
const [LR, GRADIENT] = [0.1, 0.5];

function stateOf(saved, device) {
  const entries = Object.entries(saved).flatMap(([name, fields]) =>
    Object.entries(fields).map(([key, data]) => [
      `${name}.${key}`,
      ws.tensor(data, { shape: key === 'step' ? [] : [2, 2], device }),
    ]),
  );
  return Object.fromEntries(entries);
}

/** Parameters of one shape, of which `b` is not row-major. */
function namedParameters(device) {
  const [a, b] = [ws.zeros([2, 2], { device }), ws.zeros([2, 2], { device }).transpose()].map((value) =>
    ws.parameter(value),
  );
  return {
    a,
    b,
    named: new Map([
      ['a', a],
      ['b', b],
      ['tied', a],
    ]),
  };
}

/** AdamW's next value from 0, at the default betas and eps. */
const nextValues = ({ exp_avg, exp_avg_sq, step }) =>
  exp_avg.map((first, i) => {
    const m = (0.9 * first + 0.1 * GRADIENT) / (1 - 0.9 ** (step + 1));
    const v = (0.999 * exp_avg_sq[i] + 0.001 * GRADIENT ** 2) / (1 - 0.999 ** (step + 1));
    return (-LR * m) / (Math.sqrt(v) + 1e-8);
  });

for (const Optimizer of [ws.FusedAdam, ws.ShardedAdam]) {
  deviceTest(`${Optimizer.name} matches a state by name, in any order, and gives it back`, async (t, device) => {
    const { a, b, named } = namedParameters(device);
    const optimizer = new Optimizer([{ parameters: [b] }, { parameters: [a] }], { lr: LR });
    const state = stateOf(SAVED, device);
    optimizer.loadNamedStateDict(named, state);
    assertSameBits(t, await bitsOf(optimizer.namedStateDict(named)), await bitsOf(state));
    for (const { grad } of [a, b]) grad.fill(GRADIENT);
    optimizer.step();
    for (const [name, saved] of Object.entries(SAVED))
      assertClose(t, await named.get(name).value.read(), nextValues(saved), { label: name });
  });
}

cpuTest('only a frozen group may lack its state', async (t, device) => {
  const { a, b, named } = namedParameters(device);
  const optimizer = new ws.FusedAdam([{ parameters: [a] }, { parameters: [b] }], { lr: LR });
  const state = stateOf({ a: SAVED.a }, device);
  assertInvalid(t, () => optimizer.loadNamedStateDict(named, state), /the key 'b.exp_avg'/);
  optimizer.paramGroups[1].frozen = true;
  optimizer.loadNamedStateDict(named, state);
  t.true(optimizer.paramGroups[1].frozen);
  optimizer.paramGroups[1].frozen = false;
  b.grad.fill(GRADIENT);
  optimizer.step();
  assertClose(t, await b.value.read(), Array(4).fill(-LR));
});

cpuTest('a state that does not fit is refused, and changes nothing', async (t, device) => {
  const { a, b, named } = namedParameters(device);
  const optimizer = new ws.FusedAdam([a, b]);
  const before = await bitsOf(optimizer.stateDict());
  const refuses = (message, saved, names = named) =>
    assertInvalid(t, () => optimizer.loadNamedStateDict(names, stateOf(saved, device)), message);
  refuses(/one step count, got 7 for 'a' and 3 for 'b'/, SAVED);
  refuses(/unexpected keys.*b.max_exp_avg_sq/, { a: SAVED.a, b: { ...SAVED.a, max_exp_avg_sq: [1, 1, 1, 1] } });
  refuses(/expected named to have every parameter, got none for parameter 1/, SAVED, new Map([['a', a]]));
  refuses(/expected named to be a Map/, SAVED, { a, b });
  assertSameBits(t, await bitsOf(optimizer.stateDict()), before);
});
