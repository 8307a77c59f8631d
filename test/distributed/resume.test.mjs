import { join } from 'node:path';
import { rankTests, scratchFolder } from '../helpers/ranks.mjs';

const VARIANTS = [{ optimizer: 'FusedAdam' }, { optimizer: 'ShardedAdam' }, { gatherDType: 'float8_e5m2' }];

/** Takes the steps from `first` up to `end`, going on from a file unless it starts at 0. Resolves to the state. */
async function train({ ws, group, rank, device, Trainer, bytesOf }, { options, path, first, end }) {
  const trainer = new Trainer(group, options);
  if (first > 0) trainer.load((await ws.load(`${path}.${rank}`, { device })).tensors);
  for (let step = first; step < end; step++) {
    trainer.feed(step);
    if (step === 1) trainer.optimizer.paramGroups[0].lr = 0.01;
    trainer.step();
  }
  await ws.save(`${path}.${rank}`, trainer.state());
  return bytesOf(trainer.state());
}

rankTests(
  { cpu: [2], gpu: [2] },
  {
    async 'a run that new processes resume equals an unbroken one bit for bit'(t, world) {
      const folder = scratchFolder(t);
      const trainAll = async (first, end) => {
        const states = [];
        for (const [i, options] of VARIANTS.entries())
          states.push(await world.run(train, { options, path: join(folder, `run-${i}`), first, end }));
        return states;
      };
      await world.join();
      const unbroken = await trainAll(0, 5);
      t.notDeepEqual(await trainAll(0, 2), unbroken);
      await world.stop();

      await world.start();
      await world.join();
      t.deepEqual(await trainAll(2, 5), unbroken);
    },
  },
);
