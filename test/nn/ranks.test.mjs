import { assertRanksFail, rankTests } from '../helpers/ranks.mjs';

/** Gives each rank a model and `step`, which trains it on that rank's own batch. */
async function startModels(world, { optimized }) {
  await world.join();
  await world.run(async (context, withOptimizer) => {
    const { ws, rank, device } = context;
    const nn = await import('warpstep/nn');
    nn.manualSeed(0);
    const layers = [new nn.Linear(3, 8, { device }), new nn.BatchNorm(8), new nn.Dropout(0.5)];
    const model = (context.model = new nn.Sequential(...layers));
    const optimizer = withOptimizer ? new ws.FusedAdam(model.parameters(), { lr: 0.1 }) : undefined;
    const x = ws.randn([8 + rank, 3], { device, seed: rank });
    context.step = () => {
      const { output } = ws.gradients(model.parameters(), () => {
        const y = model.forward(x);
        return { loss: ws.sum(ws.mul(y, y)), output: y };
      });
      optimizer?.step();
      return Array.from(output.slice(0, 0, 8).readSync(), (value) => Number(value === 0)).join('');
    };
  }, optimized);
}

const stateOf = ({ model }) =>
  Object.fromEntries(
    Object.entries(model.stateDict()).map(([key, tensor]) => [key, Array.from(tensor.readSync(), String)]),
  );

const loadingAlone = (key, optimized) => async (t, world) => {
  await startModels(world, { optimized });
  const action = ({ ws, model, rank, step }, loaded) => {
    if (rank === 0) model.loadStateDict({ [loaded]: ws.full([8], 5) }, { strict: false });
    step();
  };
  await assertRanksFail(t, world.ranks, action, { code: 'ERR_COLLECTIVE_MISMATCH', message: /load/, argument: key });
};

rankTests(
  { cpu: [2], gpu: [2] },
  {
    async 'ranks draw different masks, hold one state, and resume their own masks from it'(t, world) {
      await startModels(world, { optimized: true });
      await world.run(({ step }) => step());
      const [first, second] = await world.run(stateOf);
      t.deepEqual(first, second);
      const [[masks, resumed], [otherMasks, otherResumed]] = await world.run(({ model, step }) => {
        const saved = Object.fromEntries(Object.entries(model.stateDict()).map(([key, tensor]) => [key, tensor.to()]));
        const unbroken = step();
        model.loadStateDict(saved);
        return [unbroken, step()];
      });
      t.not(masks, otherMasks);
      t.deepEqual([resumed, otherResumed], [masks, otherMasks]);
    },

    async 'a rank with an empty batch joins the batch norms before a convolution going backward'(t, world) {
      await world.join();
      const [empty, whole] = await world.run(async ({ ws, rank, device }) => {
        const nn = await import('warpstep/nn');
        const placed = { dtype: 'float64', device };
        const x = ws.randn([3 * rank, 2, 4, 4], { ...placed, seed: 1 });
        return [{}, { group: null }].map((grouped) => {
          const conv = (seed) => new nn.Conv2d(2, 2, 2, { ...placed, seed });
          const model = new nn.Sequential(conv(1), new nn.BatchNorm(2, { ...placed, ...grouped }), conv(2));
          ws.gradients(model.parameters(), () => ws.sum(ws.tanh(model.forward(x))));
          return model.parameters().flatMap(({ grad }) => Array.from(grad.readSync()));
        });
      });
      t.true(empty[0].every((value) => value === 0));
      const [together, alone] = whole;
      t.true(alone.some((value) => Math.abs(value) > 0.1));
      t.true(together.every((value, index) => Math.abs(value - alone[index]) < 1e-9));
    },

    'a weight that one rank loads alone fails the next step': loadingAlone('0.bias', true),
    'so do running statistics': loadingAlone('1.running_mean', false),
  },
);
