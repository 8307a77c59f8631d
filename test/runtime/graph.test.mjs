import * as ws from 'warpstep';
import { assertInvalid, assertSame, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { readValues } from '../helpers/tensors.mjs';
import { BUSY_ROUNDS, bytesLeftBy, collectGarbage, keepBusy } from '../helpers/work.mjs';

const increment = (x) => ws.add(x, 1, { out: x });

deviceTest('capturing runs nothing, and each replay runs it once', async (t, device) => {
  const count = ws.zeros([], { device });
  const graph = ws.Graph.capture(() => ({ twice: [ws.mul(increment(count), 2)], label: 'kept' }), device);
  t.is(await count.item(), 0);
  const readings = [1, 2, 3].map(() => {
    graph.replay();
    return graph.result.twice[0].item();
  });
  t.deepEqual(await Promise.all(readings), [2, 4, 6]);
  t.is(graph.result.label, 'kept');
});

deviceTest('a capture of nothing replays', async (t, device) => {
  const graph = ws.Graph.capture(() => 5, device);
  graph.replay();
  await ws.synchronize(device);
  t.is(graph.result, 5);
});

deviceTest('replays of every glue op on new inputs equal the calls, bit for bit', async (t, device) => {
  for (const dtype of ['float32', 'float16']) {
    const [x, picks] = [ws.empty([300, 65], { dtype, device }), ws.tensor([7n, 0n, 299n], { device })];
    const work = () => {
      const weights = ws.randn([65, 33], { seed: 9, dtype, device });
      const hidden = ws.relu(ws.matmul(x, weights, { bias: ws.full([33], 0.5, { dtype, device }) }));
      hidden.slice(0, 1).copyFrom(hidden.slice(0, 0, -1));
      const total = ws.sum(hidden, { out: ws.zeros([], { device }), accumulate: true });
      const turned = ws.softmax(hidden.transpose()).to({ dtype: 'bfloat16' });
      return [total, turned, ws.sum(hidden, { dim: 0 }), ws.argmax(ws.indexSelect(hidden, picks))];
    };
    const graph = ws.Graph.capture(work, device);
    for (const seed of [1, 2]) {
      x.copyFrom(ws.randn(x.shape, { seed, device }));
      graph.replay();
      for (const [index, called] of work().entries()) {
        assertSame(t, await graph.result[index].read(), await called.read(), `${dtype} result ${index}`);
      }
    }
  }
});

deviceTest('whatever would freeze a host value or wait is refused, and the stream stays usable', async (t, device) => {
  const [x, stream] = [ws.zeros([1], { device }), ws.currentStream(device)];
  const [event, other] = [stream.record(), ws.Graph.capture(() => increment(x), device)];
  const optimizer = new ws.FusedAdam([{ value: x.to(), grad: x.to() }], { group: null });
  for (const action of [
    () => x.write([1]),
    () => ws.tensor([1], { device }),
    () => ws.fromBytes(new Uint8Array(1), { dtype: 'uint8', shape: [1], device }),
    () => ws.randn([1], { device }),
    () => (optimizer.paramGroups[0].lr = 0.1),
    () => optimizer.stats(),
    () => x.read(),
    () => x.readSync(),
    () => x.item(),
    () => x.bytes(),
    () => ws.synchronize(device),
    () => stream.synchronize(),
    () => event.millisecondsSince(event),
    () => ws.Graph.capture(() => {}, device),
    () => other.replay(),
  ]) {
    const capture = () => ws.Graph.capture(() => [increment(x), action()], device);
    t.throws(capture, { code: 'ERR_INVALID_ARGUMENT', message: /not allowed inside Graph.capture/ }, String(action));
  }
  other.replay();
  t.is(await increment(x).item(), 2);
});

deviceTest('a refusal that is caught inside the capture does not spoil it', async (t, device) => {
  const x = ws.zeros([1], { device });
  const graph = ws.Graph.capture(() => {
    assertInvalid(t, () => increment(x).readSync());
    increment(x);
  }, device);
  graph.replay();
  t.is(await x.item(), 2);
});

gpuTest('work on another device is refused', async (t, gpu) => {
  const [there, here] = [gpu, 'cpu'].map((device) => ws.zeros([1], { device }));
  for (const action of [() => increment(here), () => there.copyFrom(here), () => there.to({ device: 'cpu' })]) {
    assertInvalid(t, () => ws.Graph.capture(action, gpu), /cannot capture work on cpu/);
  }
  assertInvalid(t, () => ws.Graph.capture(() => increment(there), 'cpu'), /cannot capture work on cuda/);
  t.deepEqual([await there.item(), await here.item()], [0, 0]);
});

deviceTest('an exception, even on a side stream, ends the capture and frees what it made', async (t, device) => {
  const [x, side, failure] = [ws.zeros([1], { device }), new ws.Stream(device), new Error('mine')];
  const failing = () => {
    ws.mul(increment(x), 2);
    throw failure;
  };
  for (const work of [failing, () => ws.withStream(side, failing)]) {
    const left = bytesLeftBy(device, () => t.throws(() => ws.Graph.capture(work, device), { is: failure }));
    t.is(left, 0);
  }
  ws.withStream(side, () => increment(x));
  await side.synchronize();
  t.is(await increment(x).item(), 2);
});

deviceTest('side streams fork and join inside a capture', async (t, device) => {
  const [x, side] = [ws.zeros([1], { device }), new ws.Stream(device)];
  const graph = ws.Graph.capture(() => {
    increment(x);
    const slow = ws.withStream(side, () => ws.add(keepBusy(device), x));
    const quick = ws.mul(x, 1000);
    ws.currentStream(device).wait(side.record());
    return ws.add(slow, quick);
  }, device);
  side.dispose();
  for (const replays of [1, 2]) {
    graph.replay();
    t.is(await graph.result.item(), BUSY_ROUNDS + 1001 * replays);
  }
  graph.dispose();
});

deviceTest('a side stream that is never joined ends with the replay', async (t, device) => {
  const graph = ws.Graph.capture(() => ws.withStream(new ws.Stream(device), () => keepBusy(device)), device);
  graph.replay();
  t.is(await graph.result.item(), BUSY_ROUNDS);
  graph.dispose();
});

deviceTest('an event cannot cross into or out of a capture', (t, device) => {
  const stream = ws.currentStream(device);
  const [outside, inside] = [stream.record(), ws.Graph.capture(() => stream.record(), device).result];
  assertInvalid(t, () => ws.Graph.capture(() => stream.wait(outside), device), /cannot cross/);
  assertInvalid(t, () => stream.wait(inside), /cannot cross/);
});

deviceTest('a replay runs on the current stream, after its earlier work', async (t, device) => {
  const [x, side] = [ws.zeros([1], { device }), new ws.Stream(device)];
  const graph = ws.Graph.capture(() => ws.mul(x, 2), device);
  ws.withStream(side, () => {
    x.copyFrom(keepBusy(device));
    graph.replay();
  });
  await side.synchronize();
  t.is(await graph.result.item(), 2 * BUSY_ROUNDS);
});

deviceTest('a graph keeps the memory of inputs and temporaries that were disposed or dropped', async (t, device) => {
  const graph = ws.scope(() => {
    const input = ws.full([1000], 3, { device });
    return ws.Graph.capture(() => ws.scope(() => ws.add(ws.mul(input, 2), input)), device);
  });
  await collectGarbage();
  const bystanders = [0, 1, 2, 3].map(() => ws.full([1000], -1, { device }));
  graph.replay();
  assertSame(t, await graph.result.read(), Array(1000).fill(9));
  for (const x of bystanders) assertSame(t, await x.read(), Array(1000).fill(-1));
});

deviceTest('a graph owns its results whichever scope made it, and gives all its memory back', (t, device) => {
  const input = ws.zeros([1000], { device });
  const lifetime = () => {
    let graph;
    ws.scope(() => void (graph = ws.Graph.capture(() => ws.mul(ws.add(input, 1), 2), device)));
    t.false(graph.result.isDisposed);
    const grown = bytesLeftBy(device, () => graph.replay());
    t.is(grown, 0);
    graph.dispose();
    graph[Symbol.dispose]();
    t.deepEqual([graph.result.isDisposed, input.isDisposed], [true, false]);
    assertThrows(t, () => graph.replay(), 'ERR_DISPOSED', /^replay: the graph/);
  };
  t.is(bytesLeftBy(device, lifetime), 0);
});

deviceTest('replays that are queued still run after the graph is disposed', async (t, device) => {
  const total = ws.zeros([2], { device });
  const graph = ws.Graph.capture(() => ws.add(total, ws.full([2], 3, { device }), { out: total }), device);
  keepBusy(device).dispose();
  for (let replay = 0; replay < 10; replay++) graph.replay();
  graph.dispose();
  ws.full([2], -1, { device });
  t.deepEqual(await readValues(total), [30, 30]);
});

deviceTest('a read that is pending during a capture settles with its own values', async (t, device) => {
  const result = keepBusy(device);
  const reading = result.item();
  ws.Graph.capture(() => increment(result), device).replay();
  t.deepEqual([await reading, await result.item()], [BUSY_ROUNDS, BUSY_ROUNDS + 1]);
});
