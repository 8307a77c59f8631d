import { ALL_SIZES, assertRanksFail, naming, rankTests } from '../helpers/ranks.mjs';
import { assertSurvival, startTraining } from '../helpers/ranks-survival.mjs';

const CODE = 'ERR_TIMEOUT';

rankTests(ALL_SIZES, {
  async 'a rank that skips a call gives the others an ERR_TIMEOUT that names it'(t, world) {
    await startTraining(world, { timeoutMs: world.shortTimeoutMs });
    const step = ({ trainer }) => trainer.optimizer.step();
    await assertRanksFail(t, world.without(1), step, { code: CODE, message: [naming(1), /step/] });
    await assertSurvival(t, world.without(1), CODE);
    // Last, so that it has heard of the timeout.
    await assertSurvival(t, [world.ranks[1]], CODE);
  },
});

rankTests(
  { cpu: [3] },
  {
    async 'a barrier that a rank skips times out, and does not block the event loop meanwhile'(t, world) {
      await world.join({ timeoutMs: world.shortTimeoutMs });
      const waitAndTick = (context) => {
        const waiting = context.group.barrier();
        setImmediate(() => (context.ticked = true));
        return waiting.finally(() => (context.tickedInTime = context.ticked));
      };
      await assertRanksFail(t, world.without(0), waitAndTick, { code: CODE, message: naming(0) });
      t.true(await world.ranks[1].run(({ tickedInTime }) => tickedInTime));
    },
  },
);
