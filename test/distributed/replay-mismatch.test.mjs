// Ranks that differ in their replays. The groups' timeout is far off, and ERR_TIMEOUT would fail these tests.
import { assertRanksFail, rankTests } from '../helpers/ranks.mjs';
import { assertSurvival, startTraining } from '../helpers/ranks-survival.mjs';

const CODE = 'ERR_COLLECTIVE_MISMATCH';

/** Leaves `x`, of ones, and a `graph` that sums it in each context. */
async function captureSum(world) {
  await world.join();
  await world.run((context) => {
    const { ws, group, device } = context;
    context.x = ws.full([4], 1, { device });
    context.graph = ws.Graph.capture(() => group.allReduce(context.x), device);
  });
}

rankTests(
  { cpu: [2, 3], gpu: [2] },
  {
    async 'ranks that replay different graphs are told by the next read, and their state stays whole'(t, world) {
      await startTraining(world, { optimizer: 'FusedAdam' });
      const replayOwnChoice = async ({ ws, group, trainer, step, device }) => {
        const twin = ws.Graph.capture(() => trainer.step(), device);
        (group.rank === 1 ? twin : step).replay();
        await ws.synchronize(device);
      };
      await assertRanksFail(t, world.ranks, replayOwnChoice, { code: CODE, message: /different graphs/ });
      await assertSurvival(t, world.ranks, CODE);
    },

    async '10 replays against 11, and then a barrier, is a mismatch'(t, world) {
      await captureSum(world);
      const replayThenMeet = ({ group, graph }) => {
        for (let replay = 0; replay < (group.rank === 1 ? 11 : 10); replay++) graph.replay();
        return group.barrier();
      };
      await assertRanksFail(t, world.ranks, replayThenMeet, { code: CODE, message: [/10 replays/, /11 replays/] });
    },

    async 'a replay against a called collective is a mismatch'(t, world) {
      await captureSum(world);
      const sumOwnWay = ({ group, graph, x }) => {
        if (group.rank === 1) graph.replay();
        else group.allReduce(x);
        return x.read();
      };
      await assertRanksFail(t, world.ranks, sumOwnWay, { code: CODE, message: /replay/ });
    },

    async 'a call does not pair with the replay that one rank made before it'(t, world) {
      await captureSum(world);
      const sumAfterReplay = ({ group, graph, x }) => {
        if (group.rank === 0) graph.replay();
        group.allReduce(x);
      };
      await assertRanksFail(t, world.ranks, sumAfterReplay, { code: CODE, message: /replay/ });
    },
  },
);
