import { setTimeout as sleep } from 'node:timers/promises';
import { assertRanksFail, naming, rankTests } from '../helpers/ranks.mjs';
import { assertSurvival, replayAndWait, startTraining } from '../helpers/ranks-survival.mjs';

const CODE = 'ERR_PEER_LOST';

// Its sockets stay open, as with a machine that has frozen or lost its network.
rankTests(
  { cpu: [3], gpu: [3] },
  {
    async 'a rank stopped by SIGSTOP counts as lost, and learns that when it is continued'(t, world) {
      await startTraining(world);
      const [replaying, stopped, calling] = world.ranks;
      stopped.signal('SIGSTOP');
      const expected = { code: CODE, message: naming(1) };
      await Promise.all([
        assertRanksFail(t, [replaying], replayAndWait, expected),
        assertRanksFail(t, [calling], ({ group, step }) => (step.replay(), group.barrier()), expected),
      ]);
      await assertSurvival(t, [replaying, calling], CODE);
      stopped.signal('SIGCONT');
      await assertSurvival(t, [stopped], CODE);
    },
  },
);

rankTests(
  { cpu: [2], gpu: [] },
  {
    async 'a job whose ranks are all paused, for longer than a peer may be silent, goes on'(t, world) {
      await startTraining(world);
      for (const rank of world.ranks) rank.signal('SIGSTOP');
      await sleep(8000);
      for (const rank of world.ranks) rank.signal('SIGCONT');
      await t.notThrowsAsync(world.run(replayAndWait));
    },
  },
);
