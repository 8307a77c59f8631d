import { rankChecks, rankTests } from '../helpers/ranks.mjs';

await rankChecks('overlap', { cpu: [2, 3], gpu: [2] });

rankTests(
  { cpu: [2] },
  {
    async 'a finished gradient is averaged while the rest of the backward pass has yet to run'(t, world) {
      await world.join();
      const grads = await world.run(async ({ ws, group, rank }) => {
        // Rank 0's backward pass stops half way, at a collective of another group that rank 1 joins only later.
        const [other, token] = [await group.split(0), ws.zeros([1])];
        const gate = ws.Graph.capture(() => other.allReduce(token));
        const held = ws.differentiable((x) => ({
          output: x,
          backward(gradOutput) {
            if (rank === 0) gate.replay();
            return [gradOutput];
          },
        }));
        const [first, last] = [ws.parameter(ws.full([1], rank + 1)), ws.parameter(ws.zeros([1]))];
        const optimizer = new ws.FusedAdam([last]);
        let averaged;
        const { run } = group.communicator;
        group.communicator.run = function (...args) {
          run.apply(this, args);
          averaged = ws.currentStream().synchronize();
        };
        ws.gradients([first, last], () => ws.mul(held(first.value), last.value));
        optimizer.step();
        await averaged;
        if (rank === 1) gate.replay();
        const grad = await last.grad.item();
        await other.close();
        return grad;
      });
      t.deepEqual(grads, [1.5, 1.5]);
    },
  },
);
