import * as ws from 'warpstep';
import { assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { launchesOf } from '../helpers/launches.mjs';
import { allocatedBytes, BUSY_ROUNDS, bytesLeftBy, keepBusy } from '../helpers/work.mjs';
import { FLOATS, learnt, sumOfSquares, valuesIn } from './building.mjs';

deviceTest('parameter gives a zero gradient of the same dtype and layout', (t, device) => {
  const value = ws.full([2, 3, 4], 1, { dtype: 'bfloat16', device }).permute([2, 0, 1]);
  const parameter = ws.parameter(value);
  t.is(parameter.value, value);
  t.like(parameter.grad, { shape: value.shape, strides: value.strides, dtype: 'bfloat16', device });
  assertSame(t, valuesIn(parameter.grad), Array(24).fill(0));
});

deviceTest('it overwrites each grad, with zeros where the loss does not depend on it', (t, device) => {
  const [used, unused, discarded] = [0, 1, 2].map(() => learnt([1, 2], { device }));
  for (const { grad } of [used, unused, discarded]) grad.fill(NaN);
  const loss = ws.gradients([used, unused, discarded], () => {
    sumOfSquares(discarded.value);
    return sumOfSquares(used.value);
  });
  t.deepEqual([loss, used.grad, unused.grad, discarded.grad].map(valuesIn), [[5], [2, 4], [0, 0], [0, 0]]);
});

deviceTest('accumulate adds, and leaves an unused grad alone', (t, device) => {
  const [used, unused] = [0, 1].map(() => learnt([1, 2], { device }));
  unused.grad.fill(7);
  for (let i = 0; i < 3; i++) ws.gradients([used, unused], () => sumOfSquares(used.value), { accumulate: true });
  t.deepEqual([used.grad, unused.grad].map(valuesIn), [
    [6, 12],
    [7, 7],
  ]);
});

deviceTest('gradOutput scales the gradients and not the loss', (t, device) => {
  const w = learnt([1, 2], { device });
  const tensors = [
    ws.full([1, 1], 8, { device }),
    ws.full([], 8, { dtype: 'int32', device }),
    ws.full([], 8, { dtype: 'float64', device: 'cpu' }),
  ];
  for (const gradOutput of [8, ...tensors]) {
    const loss = ws.gradients([w], () => sumOfSquares(w.value), { gradOutput });
    t.deepEqual([loss, w.grad].map(valuesIn), [[5], [16, 32]]);
  }
});

deviceTest('a grad may have any float dtype', (t, device) => {
  for (const dtype of FLOATS) {
    for (const gradDType of FLOATS) {
      const value = ws.tensor([[1, 2]], { dtype, device });
      const w = { value, grad: ws.full([1, 2], 1, { dtype: gradDType, device }) };
      const loss = () => ws.add(ws.sum(ws.matmul(value, value.transpose())), ws.sum(value.slice(1, 1)));
      ws.gradients([w], loss, { accumulate: true });
      t.deepEqual(valuesIn(w.grad), [3, 6], `${dtype} into ${gradDType}`);
    }
  }
});

deviceTest('a wider grad holds what its value could not', (t, device) => {
  const half = { dtype: 'float16', device };
  const w = { value: ws.full([1, 1], 2 ** -10, half), grad: ws.zeros([1, 1], { device }) };
  const x = ws.full([4, 1], 2 ** 15, half);
  ws.gradients([w], () => ws.sum(ws.matmul(x, w.value)));
  t.deepEqual(valuesIn(w.grad), [2 ** 17]);
});

deviceTest('a parameter may be listed twice, and reached through any tensor over its elements', (t, device) => {
  const w = learnt([1, 2], { device });
  const alias = w.value.slice(0, 0);
  ws.gradients([w, w, { ...w }], () => ws.sum(ws.mul(alias, w.value)));
  t.deepEqual(valuesIn(w.grad), [2, 4]);
});

deviceTest('parameters may be parts of one tensor, beside a constant', (t, device) => {
  const [values, grads] = [ws.tensor([1, 2, 3], { device }), ws.zeros([3], { device })];
  const [a, b, constant] = [0, 1, 2].map((i) => ({ value: values.slice(0, i, i + 1), grad: grads.slice(0, i, i + 1) }));
  ws.gradients([a, b], () => ws.mul(ws.mul(a.value, b.value), constant.value));
  t.deepEqual(valuesIn(grads), [6, 3, 0]);
});

deviceTest('detach cuts one path, whenever it was made', (t, device) => {
  const w = learnt([1, 2], { device });
  const early = ws.detach(w.value).slice(0, 1);
  ws.gradients([w], () => ws.sum(ws.add(ws.mul(w.value, ws.detach(w.value)), ws.mul(w.value, early))));
  t.deepEqual(valuesIn(w.grad), [3, 4]);
});

deviceTest('it keeps what fn returns, as constants, and frees the rest', (t, device) => {
  const w = learnt([1, 2], { device });
  let dropped;
  const result = ws.gradients([w], () => {
    dropped = ws.mul(w.value, 3);
    return { loss: sumOfSquares(dropped), extras: [ws.add(dropped, 1)], note: 'kept' };
  });
  t.true(dropped.isDisposed);
  t.deepEqual([valuesIn(result.loss), valuesIn(result.extras[0]), result.note], [[45], [4, 7], 'kept']);
  ws.gradients([w], () => ws.sum(ws.mul(result.extras[0], w.value)));
  t.deepEqual(valuesIn(w.grad), [4, 7]);
  t.is(
    bytesLeftBy(device, () => ws.scope(() => void ws.gradients([w], () => ({ loss: sumOfSquares(w.value) })))),
    0,
  );
});

deviceTest('fn may dispose its inputs, its intermediates and gradOutput', (t, device) => {
  const w = learnt([1, 2], { device });
  const [x, gradOutput] = [ws.tensor([3, 5], { device }), ws.full([], 2, { device })];
  const loss = () => {
    const product = ws.scope(() => ws.mul(ws.mul(w.value, x), w.value));
    const total = ws.sum(product);
    for (const tensor of [x, product, gradOutput, w.value]) tensor.dispose();
    // These would take the freed memory.
    for (let i = 0; i < 4; i++) ws.full([2], NaN, { device });
    return total;
  };
  ws.gradients([w], loss, { gradOutput });
  t.deepEqual(valuesIn(w.grad), [12, 40]);
});

deviceTest('memory falls as the backward pass runs', (t, device) => {
  const [layers, size] = [8, 2 ** 14];
  const w = ws.parameter(ws.full([size], 1, { device }));
  const seen = [];
  const probe = ws.differentiable((x) => ({
    output: x,
    backward(grad) {
      seen.push(allocatedBytes(device));
      return [grad];
    },
  }));
  const before = allocatedBytes(device);
  ws.gradients([w], () => {
    let x = w.value;
    for (let layer = 0; layer < layers; layer++) x = probe(ws.relu(ws.add(x, 1)));
    return sumOfSquares(x);
  });
  // One saved result for each layer that is left, and the gradient on its way. The sums are not saved.
  t.deepEqual(
    seen.map((bytes) => Math.round((bytes - before) / (4 * size))),
    seen.map((_, done) => layers - done + 1),
  );
  t.is(seen.length, layers);
});

deviceTest('gradients through views are written in place', (t, device) => {
  const w = ws.parameter(ws.full([12], 1, { device }));
  const x = ws.full([2, 4], 1, { device });
  const labels = ws.zeros([2], { dtype: 'int32', device });
  const loss = () => ws.softmaxFocalLoss(ws.matmul(x, w.value.reshape([3, 4]).transpose()), labels);
  ws.gradients([w], loss);
  t.deepEqual(
    launchesOf(() => ws.gradients([w], loss)),
    ['matmul', 'softmaxFocalLoss', 'matmul'],
  );
});

deviceTest('the backward pass waits for a forward pass on another stream', async (t, device) => {
  const w = learnt([1], { device });
  const stream = new ws.Stream(device);
  ws.gradients([w], () => {
    const loss = ws.withStream(stream, () => ws.mul(w.value, keepBusy(device)));
    stream.dispose();
    return loss;
  });
  t.is(await w.grad.item(), BUSY_ROUNDS);
});

deviceTest('under withStream, both passes run on that stream', async (t, device) => {
  const w = learnt([1], { device });
  const stream = new ws.Stream(device);
  const [read] = ws.withStream(stream, () => {
    ws.gradients([w], () => ws.mul(w.value, keepBusy(device)));
    return [w.grad.item()];
  });
  t.is(await read, BUSY_ROUNDS);
});

deviceTest('each replay reads the values and gradOutput anew, on any streams', (t, device) => {
  const w = learnt([1, 2], { device });
  const gradOutput = ws.full([], 1, { device });
  const stream = new ws.Stream(device);
  const cubes = () => ws.sum(ws.mul(ws.mul(w.value, w.value), w.value));
  const loss = () => ws.withStream(stream, cubes);
  const graph = ws.Graph.capture(() => ws.gradients([w], loss, { gradOutput, accumulate: true }), device);
  t.deepEqual(valuesIn(w.grad), [0, 0]);
  graph.replay();
  t.deepEqual([graph.result, w.grad].map(valuesIn), [[9], [3, 12]]);
  w.value.write([2, 3]);
  gradOutput.fill(10);
  graph.replay();
  t.deepEqual([graph.result, w.grad].map(valuesIn), [[35], [123, 282]]);
});

deviceTest('a differentiable op runs alone outside gradients, and frees what it made', (t, device) => {
  const cube = ws.differentiable((x) => ({ output: ws.mul(ws.mul(x, x), x), backward: () => t.fail() }));
  const x = ws.tensor([2], { device });
  t.deepEqual(valuesIn(cube(x)), [8]);
  t.is(
    bytesLeftBy(device, () => cube(x).dispose()),
    0,
  );
});

deviceTest('a differentiable op may take constants, give integers and use ops with no gradient', (t, device) => {
  const w = learnt([-1, 2], { device });
  const gated = ws.differentiable((x, gate) => ({
    output: ws.reluBackward(x, gate),
    backward: (grad) => [ws.reluBackward(grad, gate).to({ dtype: 'float64' }), undefined],
  }));
  const rounded = ws.differentiable((x) => ({ output: x.to({ dtype: 'int32' }), backward: () => t.fail() }));
  ws.gradients([w], () => ws.mul(ws.sum(gated(w.value, ws.detach(w.value))), rounded(w.value.slice(0, 1))));
  t.deepEqual(valuesIn(w.grad), [0, 2]);
});

deviceTest('a backward function may close over constants of any scope inside fn', (t, device) => {
  const w = learnt([1, 2], { device });
  const run = () =>
    ws.gradients([w], () => {
      const [outer, returned] = [ws.tensor([3, 5], { device }), ws.full([], 1, { device })];
      const loss = ws.scope(() => {
        const inner = ws.mul(outer, 2);
        const scaled = (x) => ws.mul(ws.mul(x, outer), inner);
        return ws.sum(ws.differentiable((x) => ({ output: scaled(x), backward: (grad) => [scaled(grad)] }))(w.value));
      });
      return { loss, returned };
    });
  t.false(run().returned.isDisposed);
  t.deepEqual(valuesIn(w.grad), [18, 50]);
  t.is(
    bytesLeftBy(device, () => ws.scope(() => void run())),
    0,
  );
});

deviceTest('a backward function may return a buffer that it writes again', (t, device) => {
  const scratch = ws.zeros([1], { device });
  const scaled = (factor) =>
    ws.differentiable((x) => ({
      output: ws.mul(x, factor),
      backward: (grad) => [ws.mul(grad, factor, { out: scratch })],
    }));
  const [a, b] = [learnt([1], { device }), learnt([1], { device })];
  ws.gradients([a, b], () => {
    const [first, second] = [ws.add(a.value, 1), ws.add(b.value, 1)];
    return ws.add(scaled(2)(first), scaled(3)(second));
  });
  t.deepEqual([a.grad, b.grad].map(valuesIn), [[2], [3]]);
});
