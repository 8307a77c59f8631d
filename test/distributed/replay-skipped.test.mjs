import { ALL_SIZES, assertRanksFail, naming, rankTests } from '../helpers/ranks.mjs';
import { assertSurvival, replayAndWait, startTraining } from '../helpers/ranks-survival.mjs';

rankTests(ALL_SIZES, {
  async 'a rank that skips a replay gives the others a late ERR_TIMEOUT that names it'(t, world) {
    const optimizer = world.size === 2 ? 'FusedAdam' : 'ShardedAdam';
    await startTraining(world, { optimizer, timeoutMs: world.shortTimeoutMs });
    await assertRanksFail(t, world.without(1), replayAndWait, { code: 'ERR_TIMEOUT', message: naming(1) });
    await assertSurvival(t, world.without(1), 'ERR_TIMEOUT');
    // Last, so that it has heard of the timeout. A call before that would be a mismatch.
    await assertSurvival(t, [world.ranks[1]], 'ERR_TIMEOUT');
  },
});
