// Which group, device and NCCL library ranks end up with.
import { assertRanksFail, rankTests } from '../helpers/ranks.mjs';

/** The mean that a layer finds in a batch of this rank's number. */
function meanSeenBy({ ws, rank }, options) {
  const layer = new ws.SyncBatchNorm(1, { momentum: 1, ...options });
  layer.forward(ws.full([2, 1], rank));
  return layer.runningMean.item();
}

rankTests(
  { cpu: [2] },
  {
    async 'layers use the open group unless given null'(t, world) {
      await world.join();
      t.deepEqual(await world.run(meanSeenBy), [0.5, 0.5]);
      t.deepEqual(await world.run(meanSeenBy, { group: null }), [0, 1]);
    },

    async 'with WORLD_SIZE set and no group open, a layer refuses to train alone by accident'(t, world) {
      await world.run(({ leave }) => leave());
      await world.run(() => void (process.env.WORLD_SIZE = '2'));
      await assertRanksFail(t, world.ranks, meanSeenBy, { code: 'ERR_INVALID_ARGUMENT', message: /initProcessGroup/ });
      t.deepEqual(await world.run(meanSeenBy, { group: null }), [0, 1]);
    },
  },
);

rankTests(
  { gpu: [2] },
  {
    async 'a missing NCCL is named, with how to get it'(t, world) {
      const argument = await world.invitation({ ncclPath: '/nonexistent/libnccl.so.2' });
      const expected = { code: 'ERR_DEVICE_UNAVAILABLE', message: [/nonexistent/, /install/i], argument };
      await assertRanksFail(t, world.ranks, ({ join }, invitation) => join(invitation), expected);
    },

    async 'a rank on the CPU and one on a GPU cannot form a group'(t, world) {
      const join = ({ join, rank }, invitation) => join({ ...invitation, ...(rank === 1 && { device: 'cpu' }) });
      const expected = { code: 'ERR_COLLECTIVE_MISMATCH', message: [/CPU/, /GPU/], argument: await world.invitation() };
      await assertRanksFail(t, world.ranks, join, expected);
    },
  },
);
