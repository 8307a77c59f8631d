// What must not ruin a layer, or give a wrong gradient, without a word.
import * as ws from 'warpstep';
import { assertClose, assertInvalid } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';

const column = (device, values, dtype) => ws.tensor(values, { device, dtype, shape: [values.length, 1] });
const runningOf = (layer) => Promise.all([layer.runningMean.item(), layer.runningVar.item()]);

for (const momentum of [0.1, null]) {
  deviceTest(`momentum ${momentum}: a bad batch leaves no trace in the running statistics`, async (t, device) => {
    for (const [dtype, bad] of [
      ['float16', 70_000],
      ['float32', NaN],
      ['float32', 1e30],
      ['float64', -Infinity],
    ]) {
      const layer = new ws.SyncBatchNorm(1, { device, momentum });
      const clean = column(device, [1, 3], dtype);
      ws.scope(() => {
        for (let batch = 0; batch <= 200; batch++)
          layer.forward(batch % 150 === 0 ? column(device, [1, bad], dtype) : clean);
      });
      assertClose(t, await runningOf(layer), [2, 2], { label: `${dtype} ${bad}` });
    }
  });
}

deviceTest('only the bad channel sits a batch out, at every size', async (t, device) => {
  for (const [dtype, rows] of [
    ['float32', 4],
    ['float32', 9000],
    ['bfloat16', 9000],
  ]) {
    const x = ws.full([rows, 64], 2, { device, dtype });
    x.slice(0, 3, 4).slice(1, 5, 6).fill(NaN);
    const layer = new ws.SyncBatchNorm(64, { device, momentum: 0.5 });
    layer.forward(x);
    t.deepEqual([...(await layer.runningMean.slice(0, 4, 7).read())], [1, 0, 1]);
    t.deepEqual([...(await layer.runningVar.slice(0, 4, 7).read())], [0.5, 1, 0.5]);
  }
});

deviceTest('the third stage keeps statistics that are not finite out too', async (t, device) => {
  const [runningMean, runningVar] = [5, 6].map((value) => ws.full([1], value, { device }));
  const [mean, variance] = [1, Infinity].map((value) => ws.full([1], value, { device }));
  ws.syncBnForwardOutput(column(device, [1, 3]), { mean, variance, runningMean, runningVar });
  t.deepEqual(await runningOf({ runningMean, runningVar }), [5, 6]);
  t.is(await ws.syncBnForwardMean(column(device, [1, Infinity])).item(), Infinity);
});

deviceTest('running statistics that were loaded as NaN start again from the next batch', async (t, device) => {
  const layer = new ws.SyncBatchNorm(1, { device });
  layer.runningMean.fill(Infinity);
  layer.runningVar.fill(NaN);
  layer.forward(column(device, [1, 3]));
  assertClose(t, await runningOf(layer), [2, 2]);
});

deviceTest('backward refuses an input that has been written since forward, by whatever means', async (t, device) => {
  const dy = column(device, [1, 0, 0]);
  const writers = {
    fill: (x) => () => x.slice(0, 1, 2).fill(9),
    out: (x) => () => ws.relu(x, { out: x }),
    copyMany: (x) => () => ws.copyMany([dy], [x]),
    replay(x) {
      const graph = ws.Graph.capture(() => x.fill(9), device);
      return () => graph.replay();
    },
    step(x) {
      const optimizer = new ws.FusedAdam([{ value: x, grad: dy }]);
      return () => optimizer.step();
    },
  };
  const layer = new ws.SyncBatchNorm(1, { device });
  for (const prepare of Object.values(writers)) {
    const x = column(device, [1, 2, 4]);
    const write = prepare(x);
    const { saved } = layer.forward(x);
    assertClose(t, await layer.backward(dy, saved).read(), [0.229, -0.344, 0.115], { atol: 1e-3 });
    write();
    assertInvalid(t, () => layer.backward(dy, saved), /saved.input to be unchanged since forward/);
  }
});

deviceTest('a replayed forward pass renews what it saved', async (t, device) => {
  const [x, dy] = [column(device, [0, 0, 0]), column(device, [1, 0, 0])];
  const layer = new ws.SyncBatchNorm(1, { device });
  const graph = ws.Graph.capture(() => layer.forward(x).saved, device);
  x.write([1, 2, 4]);
  graph.replay();
  assertClose(t, await layer.backward(dy, graph.result).read(), [0.229, -0.344, 0.115], { atol: 1e-3 });
  x.fill(0);
  assertInvalid(t, () => layer.backward(dy, graph.result), /unchanged since forward/);
});

deviceTest("backward refuses another layer's saved, and a mix of two calls'", (t, device) => {
  const [layer, other] = [0, 1].map(() => new ws.SyncBatchNorm(1, { device }));
  const [first, second] = [column(device, [1, 2]), column(device, [3, 7])].map((x) => layer.forward(x).saved);
  assertInvalid(t, () => other.backward(first.input, first), /one call of this layer's forward/);
  assertInvalid(
    t,
    () => layer.backward(first.input, { ...first, input: second.input }),
    /one call of this layer's forward/,
  );
});

deviceTest('an assignment that would be ignored throws, in sloppy mode too', (t, device) => {
  const assign = new Function('layer', 'key', 'layer[key] = 0');
  for (const key of ['momentum', 'eps', 'weight', 'runningMean', 'activation', 'train'])
    assertInvalid(t, () => assign(new ws.SyncBatchNorm(1, { device }), key), new RegExp(key));
});

deviceTest('weights without a count of batches load', async (t, device) => {
  const layer = new ws.SyncBatchNorm(1, { device });
  const keys = ['weight', 'bias', 'running_mean', 'running_var'];
  layer.loadStateDict(Object.fromEntries(keys.map((key, i) => [key, ws.full([1], i + 2, { device })])));
  t.deepEqual(await runningOf(layer), [4, 5]);
});
