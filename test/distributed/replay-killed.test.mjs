import { ALL_SIZES, assertRanksFail, naming, rankTests } from '../helpers/ranks.mjs';
import { until } from '../helpers/ranks-launcher.mjs';
import { assertSurvival, startTraining } from '../helpers/ranks-survival.mjs';

const CODE = 'ERR_PEER_LOST';

const killingDuringReplays = (victim, optimizer) => async (t, world) => {
  await startTraining(world, { optimizer });
  const others = world.without(victim);
  // They return at once, and are stuck on the device when the peer dies.
  await Promise.all(others.map((rank) => rank.run(({ step }) => [1, 2, 3].forEach(() => step.replay()))));
  await world.ranks[victim].kill();
  await assertRanksFail(t, others, ({ step }) => step.result.item(), { code: CODE, message: naming(victim) });
  await assertRanksFail(t, others, ({ step }) => step.replay(), { code: CODE });
  await assertSurvival(t, others, CODE);
};

rankTests(ALL_SIZES, {
  'replays whose peer is killed fail late, and leave ShardedAdam whole': killingDuringReplays(1, 'ShardedAdam'),
});

rankTests(
  { cpu: [2, 3], gpu: [2] },
  { 'replays whose rank 0 is killed fail late, and leave FusedAdam whole': killingDuringReplays(0, 'FusedAdam') },
);

rankTests(
  { cpu: [2] },
  {
    async 'a process with stuck replays that nobody waits for still exits, and says why they failed'(t, world) {
      await startTraining(world);
      await world.ranks[0].run(({ step }) => step.replay());
      await world.ranks[1].kill();
      t.is(await world.ranks[0].finish(), 1);
      t.true(await until(() => /warpstep: ERR_PEER_LOST: .*rank 1 is gone/.test(world.ranks[0].output)));
    },
  },
);
