import { assertRanksFail, rankTests } from '../helpers/ranks.mjs';

rankTests(
  { cpu: [2, 3], gpu: [2] },
  {
    async 'ranks that replay different graphs get ERR_COLLECTIVE_MISMATCH'(t, world) {
      await world.join();
      const replayOwnChoice = async ({ ws, group, device }) => {
        const tensors = [1, 2].map((value) => ws.full([4], value, { device }));
        const graphs = tensors.map((tensor) => ws.Graph.capture(() => group.allReduce(tensor), device));
        graphs[group.rank === 1 ? 1 : 0].replay();
        // The ranks compare notes in the background.
        for (let attempt = 0; attempt < 200; attempt++) {
          await group.barrier();
          await new Promise((resolve) => setTimeout(resolve, 25));
        }
      };
      await assertRanksFail(t, world.ranks, replayOwnChoice, {
        code: 'ERR_COLLECTIVE_MISMATCH',
        message: /different graphs/,
      });
    },
  },
);
