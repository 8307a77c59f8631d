// A rank that fails after the others have gone ahead must not leave later collectives paired wrongly.
import { createRequire } from 'node:module';
import { assertRanksFail, naming, rankTests } from '../helpers/ranks.mjs';
import { assertSurvival, startTraining } from '../helpers/ranks-survival.mjs';

const CODE = 'ERR_PEER_LOST';

const runningOutOfMemory = (optimizer) => async (t, world) => {
  await startTraining(world, { optimizer });
  const starve = ({ trainer, withoutMemory }) => withoutMemory(() => trainer.optimizer.step());
  const stepAndWait = ({ ws, trainer, device }) => {
    trainer.optimizer.step();
    return ws.synchronize(device);
  };
  await Promise.all([
    assertRanksFail(t, [world.ranks[1]], starve, { code: 'ERR_OUT_OF_MEMORY' }),
    assertRanksFail(t, world.without(1), stepAndWait, { code: CODE, message: [naming(1), /out of memory/] }),
  ]);
  await assertRanksFail(t, world.ranks, ({ rollCall }) => rollCall(), { code: CODE });
  await assertSurvival(t, world.ranks, CODE);
};

rankTests(
  { cpu: [2, 3], gpu: [2] },
  {
    "running out of memory in FusedAdam's collectives fails the group": runningOutOfMemory('FusedAdam'),
    "running out of memory in ShardedAdam's collectives fails the group": runningOutOfMemory('ShardedAdam'),
  },
);

rankTests(
  { cpu: [2] },
  {
    async 'a worker that waits for a peer can be terminated'(t, world) {
      // Only the termination can end the wait within the test's patience.
      const options = await world.invitation({ timeoutMs: 3_600_000 });
      const terminate = async ({ rank, worldSize }, [entry, options]) => {
        const { Worker } = await import('node:worker_threads');
        const source = `const ws = require(${JSON.stringify(entry)}), { parentPort, workerData } = require('worker_threads');
          ws.initProcessGroup(workerData).then((group) => {
            parentPort.postMessage('joined');
            group.allReduce(ws.zeros([1]));
          });`;
        const worker = new Worker(source, { eval: true, workerData: { rank, worldSize, ...options } });
        await new Promise((resolve) => worker.once('message', () => setTimeout(resolve, 200)));
        await worker.terminate();
      };
      await Promise.all([
        world.ranks[0].run(({ join }, invitation) => join(invitation), options),
        world.ranks[1].run(terminate, [createRequire(import.meta.url).resolve('warpstep'), options]),
      ]);
      await assertRanksFail(t, [world.ranks[0]], ({ group }) => group.barrier(), { code: CODE, message: naming(1) });
    },
  },
);
