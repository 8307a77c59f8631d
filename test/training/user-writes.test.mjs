// An optimizer rereads 16-bit values only after something has written them, so every way to write must tell it.
import * as ws from 'warpstep';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';

const sevens = (device) => ws.full([4], 7, { dtype: 'float16', device });

/** Two steps leave the optimizer trusting its masters. With no gradient they change nothing. */
function settled(value, Optimizer = ws.FusedAdam) {
  const optimizer = new Optimizer([{ value, grad: ws.zeros(value.shape, { device: value.device }) }]);
  optimizer.step();
  optimizer.step();
  return optimizer;
}

async function assertKept(t, value, step, label) {
  step();
  step();
  t.deepEqual([...(await value.read())], [7, 7, 7, 7], label);
}

const WRITES = {
  fill: (value) => value.fill(7),
  write: (value) => value.write([7, 7, 7, 7]),
  'a copy from the CPU': (value) => value.copyFrom(sevens('cpu')),
  'a view of other bits': (value) => value.reshape([2, 2]).view('int16').fill(0x4700),
  "an op's out": (value) => ws.add(value, 6, { out: value }),
  matmul: (value, device) =>
    ws.matmul(ws.full([1, 1], 1, { dtype: 'float16', device }), sevens(device).reshape([1, 4]), {
      out: value.reshape([1, 4]),
    }),
  copyMany: (value, device) => ws.copyMany([sevens(device)], [value]),
  "adamStep's copy": (copy, device) => {
    const [grad, m, v] = [0, 1, 2].map(() => ws.zeros([4], { device }));
    ws.adamStep([{ value: ws.full([4], 7, { device }), grad, m, v, copy }], { step: 1 });
  },
  'a graph': (value, device) => ws.Graph.capture(() => value.fill(7), device).replay(),
};

for (const Optimizer of [ws.FusedAdam, ws.ShardedAdam]) {
  deviceTest(`${Optimizer.name} honours every kind of write, called and replayed`, async (t, device) => {
    for (const [name, write] of Object.entries(WRITES)) {
      for (const replayed of [false, true]) {
        const value = ws.full([4], 1, { dtype: 'float16', device });
        const optimizer = settled(value, Optimizer);
        const graph = ws.Graph.capture(() => optimizer.step(), device);
        write(value, device);
        await assertKept(t, value, () => (replayed ? graph.replay() : optimizer.step()), name);
      }
    }
  });
}

deviceTest('a write outlasts a skipped step', async (t, device) => {
  const parameter = { value: ws.full([4], 1, { dtype: 'float16', device }), grad: ws.full([4], NaN, { device }) };
  const optimizer = new ws.FusedAdam([parameter]);
  parameter.value.fill(7);
  optimizer.step();
  optimizer.zeroGrad();
  await assertKept(t, parameter.value, () => optimizer.step());
});

deviceTest('a graph captured before the optimizer was made may write its values', async (t, device) => {
  const value = ws.full([4], 1, { dtype: 'float16', device });
  const graph = ws.Graph.capture(() => void value.fill(7), device);
  const optimizer = settled(value);
  graph.replay();
  await assertKept(t, value, () => optimizer.step());
});

deviceTest("a graph's result may be a value", async (t, device) => {
  const source = ws.full([4], 1, { device });
  const graph = ws.Graph.capture(() => source.to({ dtype: 'float16' }), device);
  graph.replay();
  const optimizer = settled(graph.result);
  source.fill(7);
  graph.replay();
  await assertKept(t, graph.result, () => optimizer.step());
});

deviceTest('a captured step honours writes after its optimizer is disposed', async (t, device) => {
  const value = ws.full([4], 1, { dtype: 'float16', device });
  const optimizer = settled(value);
  const graph = ws.Graph.capture(() => optimizer.step(), device);
  optimizer.dispose();
  value.fill(7);
  await assertKept(t, value, () => graph.replay());
});

deviceTest("two optimizers over one value see each other's steps", async (t, device) => {
  for (const moverFirst of [true, false]) {
    const value = ws.full([4], 8, { dtype: 'float16', device });
    const makeMover = () => new ws.FusedAdam([{ value, grad: ws.full([4], 1, { device }) }], { lr: 1 });
    const [mover, idle] = moverFirst ? [makeMover(), settled(value)] : [settled(value), makeMover()].reverse();
    mover.step();
    await assertKept(t, value, () => idle.step());
  }
});

gpuTest('a write through the pointer is honoured', async (t, device) => {
  const value = ws.full([4], 1, { dtype: 'float16', device });
  const optimizer = settled(value);
  const foreign = ws.fromPointer(value.pointer, { dtype: 'float16', shape: [4], owner: value });
  optimizer.step();
  foreign.fill(7);
  await assertKept(t, value, () => optimizer.step());
});
