import { setTimeout as sleep } from 'node:timers/promises';
import { ALL_SIZES, assertRanksFail, naming, rankTests } from '../helpers/ranks.mjs';
import { assertSurvival, startTraining } from '../helpers/ranks-survival.mjs';

const CODE = 'ERR_PEER_LOST';
const PROMISED_MS = 10_000;

const killing = (victim, action) => async (t, world) => {
  await startTraining(world);
  const others = world.without(victim);
  const failed = assertRanksFail(t, others, action, { code: CODE, message: naming(victim) });
  // Time for them to start waiting; the outcome must be the same if they have not.
  await sleep(100);
  const killedAt = performance.now();
  await Promise.all([world.ranks[victim].kill(), failed]);
  t.true(performance.now() - killedAt < PROMISED_MS);
  await assertSurvival(t, others, CODE);
};

rankTests(ALL_SIZES, {
  'a killed rank gives the others ERR_PEER_LOST within 10 seconds': killing(1, ({ trainer }) => void trainer.step()),
});

rankTests(
  { cpu: [2, 3], gpu: [2] },
  { 'so does a killed rank 0, which hosts the rendezvous': killing(0, ({ group }) => group.barrier()) },
);
