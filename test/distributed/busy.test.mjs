import { rankTests } from '../helpers/ranks.mjs';
import { startTraining } from '../helpers/ranks-survival.mjs';

// Longer than the 10 seconds within which a dead rank is found.
const BUSY_MS = 10_500;

async function stepAfterPause({ ws, rank, worldSize, device, step, trainer }, busyMs) {
  // Rank 0 hosts the rendezvous, so it is one of the busy ones.
  if (rank < worldSize - 1) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, busyMs);
  // The last rank has both a replay and a call waiting.
  step.replay();
  trainer.step();
  await ws.synchronize(device);
  return (await trainer.optimizer.stats()).steps;
}

rankTests(
  { cpu: [3], gpu: [3] },
  {
    async 'ranks whose JavaScript is busy are not taken for dead'(t, world) {
      await startTraining(world);
      t.deepEqual(await world.run(stepAfterPause, BUSY_MS), [4, 4, 4]);
    },
  },
);
