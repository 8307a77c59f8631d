// Freed memory serves later tensors, called and captured, and never one that is still needed.
import * as ws from 'warpstep';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { readValues } from '../helpers/tensors.mjs';
import { allocatedBytes, BUSY_ROUNDS, bytesLeftBy, collectGarbage, keepBusy } from '../helpers/work.mjs';

const MIB = 2 ** 20;

function peakOf(device, action) {
  ws.resetPeakMemory(device);
  const before = allocatedBytes(device);
  const result = action();
  return { result, peak: ws.memoryStats(device).peakBytes - before };
}

/** `step` gives one tensor, and frees all else that it makes. */
async function assertReplaysLikeCall(t, device, step) {
  const called = peakOf(device, step);
  const captured = peakOf(device, () => ws.Graph.capture(step, device));
  t.true(captured.peak <= 1.1 * called.peak, `${captured.peak} bytes captured and ${called.peak} called`);
  const graph = captured.result;
  for (let replay = 0; replay < 2; replay++) {
    graph.replay();
    assertSame(t, await graph.result.read(), await called.result.read());
  }
  graph.dispose();
}

/** Replaces `x` by what `next` makes of it. */
function advance(x, next) {
  const result = ws.scope(() => next(x));
  x.dispose();
  return result;
}

deviceTest('a captured chain needs the memory of two links, as a called one does', (t, device) =>
  assertReplaysLikeCall(t, device, () => {
    let x = ws.full([100_000], 1, { device });
    for (let link = 0; link < 31; link++) x = advance(x, () => ws.add(x, ws.full([], link, { device })));
    return x;
  }),
);

/** The sizes of ResNet-50's activations, in units of its smallest, with what a backward pass makes and frees. */
function residualStep(device, unit, side) {
  const stages = [
    { blocks: 3, narrow: 8, wide: 32 },
    { blocks: 4, narrow: 4, wide: 16 },
    { blocks: 6, narrow: 2, wide: 8 },
    { blocks: 3, narrow: 1, wide: 4 },
  ];
  const perBlock = ({ narrow, wide }) => [narrow, narrow, narrow, narrow, wide, wide];
  const sizes = [32, 32, 8, ...stages.flatMap((stage) => Array(stage.blocks).fill(perBlock(stage)).flat())];
  const layer = (size, ...inputs) =>
    ws.scope(() => {
      const statistic = inputs.map((input) => input.slice(0, -1)).reduce((a, b) => ws.add(ws.mul(a, 0.5), b));
      return ws.add(statistic.expand([size * unit]), 1);
    });
  const saved = [ws.full([1], 1, { device })];
  for (const size of sizes) saved.push(layer(size, saved.at(-1)));
  const [main, weightGrad] = [ws.currentStream(device), ws.zeros([1], { device })];
  let gradient = ws.full([1], 1, { device });
  while (saved.length > 1) {
    const activation = saved.pop();
    const addUp = () =>
      ws.scope(
        () => void ws.add(weightGrad, ws.add(gradient.slice(0, -1), activation.slice(0, -1)), { out: weightGrad }),
      );
    if (side) ws.withStream(side, addUp);
    else addUp();
    const next = layer(sizes[saved.length - 1], gradient, activation);
    if (side) main.wait(side.record());
    for (const spent of [gradient, activation]) spent.dispose();
    gradient = next;
  }
  for (const spent of [gradient, saved[0]]) spent.dispose();
  return weightGrad;
}

deviceTest('blocks of one size serve other sizes in a captured residual network', (t, device) =>
  assertReplaysLikeCall(t, device, () => residualStep(device, 4096)),
);

deviceTest('so they do with weight gradients on a second stream', (t, device) => {
  const side = new ws.Stream(device);
  return assertReplaysLikeCall(t, device, () => residualStep(device, 4096, side));
});

deviceTest('many small blocks join to serve a large one', (t, device) =>
  assertReplaysLikeCall(t, device, () => {
    for (const count of [32, 8, 2, 16, 1])
      ws.scope(() => void Array.from({ length: count }, () => ws.full([(2 * MIB) / count], count, { device })));
    return ws.full([1000], 5, { device });
  }),
);

deviceTest('gradients works inside a capture in the memory of a call, and refuses to hold one', async (t, device) => {
  const weight = ws.parameter(ws.randn([64, 64], { seed: 1, std: 0.2, device }));
  const [input, ones] = [ws.randn([512, 64], { seed: 2, device }), ws.full([512 * 64, 1], 1, { device })];
  const loss = () => {
    let x = input;
    for (let layer = 0; layer < 12; layer++) x = ws.scope(() => ws.relu(ws.matmul(x, weight.value)));
    return ws.matmul(x.reshape([1, -1]), ones);
  };
  await assertReplaysLikeCall(t, device, () => {
    ws.gradients([weight], loss).dispose();
    return weight.grad.to();
  });
  const nested = () => ws.gradients([weight], () => ws.Graph.capture(loss, device).result);
  assertInvalid(t, nested, /^Graph.capture: not allowed inside gradients/);
});

deviceTest('random lifetimes on three streams keep every value, called and replayed', async (t, device) => {
  const streams = [ws.currentStream(device), new ws.Stream(device), new ws.Stream(device)];
  function play(seed) {
    const random = new Random(seed);
    const live = [{ tensor: ws.zeros([1], { device }), value: 0, stream: streams[0] }];
    for (let move = 0; move < 200; move++) {
      const [stream, source] = [random.pick(streams), random.pick(live)];
      const size = random.pick([1, 100, 5000, 20_000, 70_000]);
      if (stream !== source.stream) stream.wait(source.stream.record());
      const tensor = ws.withStream(stream, () => ws.scope(() => ws.add(source.tensor.slice(0, -1).expand([size]), 1)));
      live.push({ tensor, value: source.value + 1, stream });
      while (live.length > random.integer(3, 12)) live.splice(random.integer(0, live.length), 1)[0].tensor.dispose();
    }
    return live;
  }
  async function check(live) {
    await ws.synchronize(device);
    for (const { tensor, value } of live) t.true((await tensor.read()).every((found) => found === value));
  }
  for (const seed of [1, 2, 3]) {
    await check(play(seed));
    const graph = ws.Graph.capture(() => play(seed), device);
    graph.replay();
    graph.replay();
    await check(graph.result);
    graph.dispose();
  }
});

/** The address that the next tensor gets, once one that `side` read has been disposed. */
function addressesAround(device, side, join) {
  // A capture places a tensor by its size beside the largest so far, so that one comes first.
  ws.empty([64 * MIB], { device }).dispose();
  const x = ws.full([12_345], 1, { device });
  const address = x.pointer;
  const read = ws.withStream(side, () => ws.scope(() => ws.add(x.slice(0, -1), keepBusy(device))));
  if (join) ws.currentStream(device).wait(side.record());
  x.dispose();
  return { read, reused: ws.full([12_345], -1, { device }).pointer === address };
}

deviceTest('a block that a second stream used is reused once that stream has been waited for', async (t, device) => {
  const side = new ws.Stream(device);
  const called = addressesAround(device, side, true);
  t.deepEqual([called.reused, await called.read.item()], [true, BUSY_ROUNDS + 1]);
  for (const join of [true, false]) {
    const graph = ws.Graph.capture(() => addressesAround(device, side, join), device);
    graph.replay();
    t.deepEqual([graph.result.reused, await graph.result.read.item()], [join, BUSY_ROUNDS + 1]);
    graph.dispose();
  }
});

deviceTest('a wait that came before a second stream’s last use does not free the block', async (t, device) => {
  const side = new ws.Stream(device);
  const direct = (x, total) => () => ws.add(total, x.slice(0, -1), { out: total });
  const throughGraph = (x, total) => {
    const graph = ws.Graph.capture(() => ws.scope(direct(x, total)), device);
    return Object.assign(() => graph.replay(), { graph });
  };
  for (const makeUse of [direct, throughGraph]) {
    const [x, total] = [ws.full([23_456], 1, { device }), ws.zeros([1], { device })];
    const use = makeUse(x, total);
    ws.scope(() => {
      ws.withStream(side, use);
      ws.currentStream(device).wait(side.record());
      ws.withStream(side, () => [keepBusy(device), use()]);
    });
    x.dispose();
    use.graph?.dispose();
    ws.full([23_456], -1, { device });
    await side.synchronize();
    t.is(await total.item(), 2);
  }
});

deviceTest('an empty tensor that a capture makes keeps what is written between replays', async (t, device) => {
  const graph = ws.Graph.capture(() => {
    ws.full([1000], -1, { device }).dispose();
    const input = ws.empty([3], { device });
    return { input, output: ws.mul(input, 2) };
  }, device);
  graph.result.input.write([1, 2, 3]);
  graph.replay();
  graph.replay();
  t.deepEqual(await readValues(graph.result.output), [2, 4, 6]);
});

deviceTest('tensors that a captured list names are not shared with later ones', async (t, device) => {
  const target = ws.zeros([1000], { device });
  const graph = ws.Graph.capture(() => {
    ws.full([10_000], -1, { device }).dispose();
    ws.scope(() => ws.copyMany([ws.full([1000], 4, { device })], [target]));
    return ws.sum(ws.full([10_000], 1, { device }));
  }, device);
  graph.replay();
  graph.replay();
  assertSame(t, await target.read(), Array(1000).fill(4));
  t.is(await graph.result.item(), 10_000);
});

deviceTest('a view of a result outlives its graph, without all of the graph’s memory', async (t, device) => {
  const graph = ws.Graph.capture(() => {
    const large = ws.full([8 * MIB], 3, { device });
    return ws.mul(large.slice(0, -2), 2);
  }, device);
  graph.replay();
  const view = graph.result.reshape([2, 1]);
  t.is(
    bytesLeftBy(device, () => graph.dispose()),
    -32 * MIB,
  );
  await ws.synchronize(device);
  t.deepEqual(await readValues(view), [6, 6]);
});

deviceTest('a capture takes over what a warm-up left idle, and gives it back with the graph', async (t, device) => {
  const reserved = () => ws.memoryStats(device).reservedBytes;
  const step = () => ws.scope(() => void [1, 2, 3, 4].map((value) => ws.full([16 * MIB], value, { device })));
  await collectGarbage();
  step();
  const warm = reserved();
  const graph = ws.Graph.capture(step, device);
  const captured = reserved();
  t.true(captured <= warm + 32 * MIB, `${captured} bytes after the capture and ${warm} before`);
  graph.dispose();
  await ws.synchronize(device);
  t.true(reserved() <= captured - 256 * MIB);
});
