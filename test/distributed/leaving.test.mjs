import { assertRanksFail, naming, rankTests } from '../helpers/ranks.mjs';
import { assertSurvival, startTraining } from '../helpers/ranks-survival.mjs';

const CODE = 'ERR_PEER_LOST';

/** Rank `leaver` queues a last collective and leaves at once. The others get its result, and fail on the next one. */
const leaving = (leaver, leave) => async (t, world) => {
  await startTraining(world);
  await world.run((context) => {
    context.last = context.ws.full([100_000], 1);
    context.group.allReduce(context.last);
  });
  await leave(t, world.ranks[leaver]);
  const others = world.without(leaver);
  for (const rank of others) t.is(await rank.run(({ ws, last }) => ws.sum(last).item()), 100_000 * world.size);
  await assertRanksFail(t, others, ({ rollCall }) => rollCall(), { code: CODE, message: naming(leaver) });
  await assertSurvival(t, others, CODE);
};

const endScript = async (t, rank) => t.is(await rank.finish(), 0);

rankTests(
  { cpu: [2, 3], gpu: [2] },
  {
    'a rank 0 that ends without close() finishes its collectives first': leaving(0, endScript),

    async 'every rank can end without close(), with replays still queued'(t, world) {
      await startTraining(world);
      await world.run(({ step }) => [1, 2, 3].forEach(() => step.replay()));
      await Promise.all(world.ranks.map((rank) => endScript(t, rank)));
      for (const { output } of world.ranks) t.notRegex(output, /error/i);
    },
  },
);

rankTests(
  { cpu: [3] },
  {
    'so does any other rank': leaving(2, endScript),

    'so does a rank that calls process.exit()': leaving(1, async (t, rank) => {
      await rank.run(() => void setImmediate(() => process.exit(7)));
      t.is(await rank.exited(), 7);
    }),

    'so does a rank that closes the group early': leaving(0, (_, rank) => rank.run(({ group }) => group.close())),
  },
);

rankTests(
  { cpu: [2, 3], gpu: [2] },
  {
    async 'ranks can close two groups in opposite orders'(t, world) {
      await world.join();
      const closeBoth = async ({ group, rank, rollCall }) => {
        const groups = [group, await group.split(0)];
        const sums = [await rollCall(groups[0]), await rollCall(groups[1])];
        for (const each of rank === 0 ? groups : groups.toReversed()) await each.close();
        return sums;
      };
      const sum = (world.size * (world.size + 1)) / 2;
      t.deepEqual(await world.run(closeBoth), Array(world.size).fill([sum, sum]));
    },

    async 'a group that is closed can be formed again at once on the same port'(t, world) {
      const rejoin = async ({ rank, device, join, leave, rollCall }, invitation) => {
        await leave();
        const sums = [];
        for (let round = 0; round < (device === 'cpu' ? 12 : 2); round++) {
          await join(invitation);
          sums.push(await rollCall());
          // So that the others come back while the old rendezvous is still there.
          if (rank === 0 && round % 2 === 0) await new Promise((resolve) => setTimeout(resolve, 100));
          await leave();
        }
        return [...new Set(sums)];
      };
      for (const sums of await world.run(rejoin, await world.invitation()))
        t.deepEqual(sums, [(world.size * (world.size + 1)) / 2]);
    },
  },
);
