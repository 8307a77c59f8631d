// What must hold after a group has failed: nothing is lost, and nothing hangs.
import { join } from 'node:path';
import { assertRanksFail, scratchFolder } from './ranks.mjs';

/** Joins the ranks and trains a little. Leaves `trainer`, its captured `step` and its `lastState` in each context. */
export async function startTraining(world, { timeoutMs, optimizer = 'ShardedAdam' } = {}) {
  await world.join(timeoutMs && { timeoutMs });
  await world.run(async (context, optimizer) => {
    const trainer = (context.trainer = new context.Trainer(context.group, { optimizer }));
    await trainer.step().item();
    context.step = context.ws.Graph.capture(() => trainer.step(), context.device);
    context.step.replay();
    context.lastState = await context.bytesOf(trainer.state());
    await context.group.barrier();
  }, optimizer);
}

/** The failure persists, each rank saves the state of its last whole step, and its process ends by itself. */
export async function assertSurvival(t, ranks, code) {
  await assertRanksFail(t, ranks, ({ group }) => group.barrier(), { code });
  const folder = scratchFolder(t);
  const survive = async (rank) => {
    const { saved, expected } = await rank.run(
      async ({ ws, trainer, bytesOf, lastState }, path) => {
        await ws.save(path, trainer.state());
        return { saved: await bytesOf((await ws.load(path, { device: 'cpu' })).tensors), expected: lastState };
      },
      join(folder, `${rank.rank}.safetensors`),
    );
    t.deepEqual(saved, expected, `the state of rank ${rank.rank}`);
    t.is(await rank.finish(), 0, `the exit code of rank ${rank.rank}`);
  };
  await Promise.all(ranks.map(survive));
}

/** Replays that cannot finish. The error may come late, so this waits for them. */
export async function replayAndWait({ ws, step, device }) {
  step.replay();
  await ws.synchronize(device);
}
