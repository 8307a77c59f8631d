// Ranks whose layers differ are told so, instead of training apart.
import { assertRanksFail, rankTests } from '../helpers/ranks.mjs';

const code = 'ERR_COLLECTIVE_MISMATCH';

rankTests(
  { cpu: [2], gpu: [2] },
  {
    async 'a state that only rank 0 has loaded'(t, world) {
      await world.join();
      const load = ({ ws, group, rank }) => {
        const layer = new ws.SyncBatchNorm(1, { group });
        if (rank === 0) layer.loadStateDict({ ...layer.stateDict(), running_mean: ws.full([1], 50) });
        layer.forward(ws.zeros([2, 1]));
      };
      await assertRanksFail(t, world.ranks, load, { code, message: /after loading a state/ });
    },

    async 'options that differ'(t, world) {
      await world.join();
      const differ = ({ ws, group, rank }) => {
        new ws.SyncBatchNorm(1, { group, momentum: rank === 0 ? 0.1 : 0.5 }).forward(ws.zeros([2, 1]));
      };
      await assertRanksFail(t, world.ranks, differ, { code, message: [/momentum 0.1/, /momentum 0.5/] });
    },
  },
);
