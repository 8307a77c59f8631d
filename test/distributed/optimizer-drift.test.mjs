// What one rank does alone to its optimizer must not take it away from the others.
import { assertRanksFail, rankTests } from '../helpers/ranks.mjs';

/** Leaves `create(name, options)`, and the state of a FusedAdam after some steps, in each rank's context. */
async function prepare(world) {
  await world.join();
  await world.run((context) => {
    const { ws, group } = context;
    context.create = (name = 'FusedAdam', options = {}) => {
      const parameter = { value: ws.zeros([64]), grad: ws.full([64], 1) };
      const optimizer = new ws[name]([parameter], { group, ...options });
      return { parameter, optimizer };
    };
    context.stateAfter = (steps, name) => {
      const { optimizer } = context.create(name);
      for (let step = 0; step < steps; step++) optimizer.step();
      return optimizer.stateDict();
    };
  });
}

/** `action` makes `context.run` and ends in a step, which must fail on every rank and move no value. */
const refused = (action, message, argument) => async (t, world) => {
  await prepare(world);
  await assertRanksFail(t, world.ranks, action, { code: 'ERR_COLLECTIVE_MISMATCH', message, argument });
  const values = await world.run(async ({ ws, run }) => {
    await ws.synchronize().catch(() => undefined);
    return [...(await run.parameter.value.read())];
  });
  for (const value of values) t.deepEqual(value, Array(64).fill(0));
};

const differingIn = (options, message) =>
  refused(
    (context, options) => {
      context.run = context.create('FusedAdam', context.rank === 1 ? options : {});
      context.run.optimizer.step();
    },
    message,
    options,
  );

/** `change` is source text, since it travels to the ranks. */
const betweenReplays = (change, message) =>
  refused(
    async (context, change) => {
      const state = context.stateAfter(3);
      const { optimizer } = (context.run = context.create());
      const graph = context.ws.Graph.capture(() => optimizer.step());
      new Function('optimizer', 'rank', 'state', change)(optimizer, context.rank, state);
      graph.replay();
      await context.ws.synchronize();
    },
    message,
    change,
  );

rankTests(
  { cpu: [2], gpu: [2] },
  {
    'a state that only rank 0 loads fails the next step': refused((context) => {
      const state = context.stateAfter(3);
      const { optimizer } = (context.run = context.create());
      if (context.rank === 0) optimizer.loadStateDict(state);
      optimizer.step();
    }, /after loading a state/),

    'different learning rates fail the first step': differingIn({ lr: 0.1 }, [/lr 0\.001/, /lr 0\.1/]),

    'shards of different steps fail the next step': refused((context) => {
      const shards = [10, 1].map((steps) => context.stateAfter(steps, 'ShardedAdam'));
      const { optimizer } = (context.run = context.create('ShardedAdam'));
      optimizer.loadStateDict(shards[context.rank]);
      optimizer.step();
    }, /after loading a state/),

    'a rate that one rank sets between replays fails the next': betweenReplays(
      'if (rank === 1) optimizer.paramGroups[0].lr = 0.1',
    ),

    async 'ranks may load in turn, and make the same changes in any order, between replays too'(t, world) {
      await prepare(world);
      const values = await world.run(async ({ ws, group, rank, create, stateAfter }) => {
        const state = stateAfter(3);
        const { parameter, optimizer } = create();
        const [settings] = optimizer.paramGroups;
        const graph = ws.Graph.capture(() => optimizer.step());
        for (const turn of [0, 1]) {
          if (rank === turn) optimizer.loadStateDict(state);
          await group.barrier();
        }
        Object.assign(settings, rank === 0 ? { lr: 0.5, eps: 0 } : { eps: 0, lr: 0.5 });
        graph.replay();
        if (rank === 0) for (const lr of [7, 0.5]) settings.lr = lr;
        graph.replay();
        optimizer.step();
        return (await parameter.value.read())[0];
      });
      t.is(values[0], values[1]);
      t.true(Math.abs(values[0] + 1.5) < 1e-5, `${values[0]}`);
    },
  },
);

const OPTIONS = {
  betas: [0.5, 0.999],
  eps: 0.1,
  weightDecay: 0.1,
  variant: 'apex',
  biasCorrection: false,
  maxGradNorm: 1,
  lossScale: 'dynamic',
  skipNonFinite: false,
};

rankTests(
  { cpu: [2] },
  {
    ...Object.fromEntries(
      Object.entries(OPTIONS).map(([name, value]) => [
        `a different ${name} fails the first step`,
        differingIn({ [name]: value }, new RegExp(name)),
      ]),
    ),

    'a group that one rank freezes later fails the next step': refused((context) => {
      const { optimizer } = (context.run = context.create('ShardedAdam', { lr: 0 }));
      optimizer.step();
      optimizer.paramGroups[0].frozen = context.rank === 0;
      optimizer.step();
    }, /frozen true/),

    'different rates set between replays fail the next': betweenReplays('optimizer.paramGroups[0].lr = rank + 2', [
      /lr 2/,
      /lr 3/,
    ]),

    'a state that only rank 0 loads between replays fails the next': betweenReplays(
      'if (rank === 0) optimizer.loadStateDict(state)',
    ),

    'states that differ in one moment fail the next step': refused((context) => {
      const state = context.stateAfter(3);
      state['state.0.exp_avg'].slice(0, 63).fill(context.rank);
      const { optimizer } = (context.run = context.create());
      optimizer.loadStateDict(state);
      optimizer.step();
    }, /after loading a state/),

    async 'parameters in different layouts are refused'(t, world) {
      await world.join();
      const create = ({ ws, rank }) => {
        const value = rank === 0 ? ws.zeros([2, 3]) : ws.zeros([3, 2]).transpose();
        new ws.FusedAdam([ws.parameter(value)]);
      };
      await assertRanksFail(t, world.ranks, create, { code: 'ERR_COLLECTIVE_MISMATCH', message: /strides \[1, 2\]/ });
    },
  },
);
