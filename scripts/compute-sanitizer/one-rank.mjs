// Launches every variant of every kernel that one rank can reach, on tensors that end where their allocations do. The
// tests check the values; this is for tools that watch the accesses.
import * as ws from 'warpstep';

const device = 'cuda';
/** @type {ws.DType[]} */
const FLOATS = ['float32', 'float16', 'bfloat16', 'float64'];
/** @type {ws.DType[]} */
const DTYPES = [...FLOATS, 'float8_e5m2', 'int64', 'int32', 'int16', 'int8', 'uint8', 'bool', 'complex64'];

/** @type {(shape: number[], dtype: ws.DType, offset?: number) => ws.Tensor} */
function make(shape, dtype, offset = 0) {
  const size = shape.reduce((product, extent) => product * extent, 1);
  return ws
    .full([offset + size], 1, { dtype, device })
    .slice(0, offset)
    .reshape(shape);
}

/** @type {(from: ws.DType, to: ws.DType) => void} */
function copies(from, to) {
  make([4096], to).copyFrom(make([4096], from));
  make([1031], to, 1).copyFrom(make([1031], from, 3));
  make([5, 64], to)
    .slice(1, 0, 32)
    .copyFrom(make([5, 32], from));
  make([99], to)
    .slice(0, 0, 99, 2)
    .fill(0)
    .copyFrom(make([50], from));
  for (const [rows, columns] of [
    [80, 96],
    [67, 45],
    [45, 67],
    [256, 3],
    [256, 4],
    [301, 5],
    [5, 301],
  ]) {
    make([columns, rows], to).copyFrom(make([rows, columns], from).transpose());
  }
}

/** @param {ws.DType} dtype */
function glue(dtype) {
  for (const x of [make([64, 64], dtype), make([37, 29], dtype, 1)]) {
    ws.add(x, x);
    ws.mul(x, x.slice(0, 0, 1));
    ws.softmax(x);
    ws.argmax(x);
    ws.sum(x, { dim: 0 });
  }
  ws.sum(ws.randn([100_003], { dtype, device }));
}

/** @param {ws.DType} dtype */
function focal(dtype) {
  for (const classes of [2, 3, 4, 5, 7, 8, 11, 16, 17, 19, 25, 32, 33, 64, 1000, 1001, 1101, 2048, 130_001]) {
    const rows = classes > 1000 ? 2 : classes > 64 ? 5 : 150;
    const labels = ws.tensor(
      Int32Array.from({ length: rows }, (_, row) => ((row * 7) % (classes + 1)) - (row % 2)).map((label) =>
        Math.min(label, classes - 1),
      ),
      { device },
    );
    const [aligned, shifted] = [make([rows, classes], dtype), make([rows, classes], dtype, 1)];
    ws.softmaxFocalLossWithGrad(aligned, labels, { out: aligned });
    ws.softmaxFocalLossWithGrad(shifted, labels, { reduction: 'none' });
    if (![2, 3, 64, 1001].includes(classes)) continue;
    for (const gamma of [2, 1.5]) {
      ws.sigmoidFocalLossWithGrad(aligned, labels, {
        gamma,
        out: aligned,
        normalizer: ws.countPositives(labels, classes),
      });
      ws.sigmoidFocalLossWithGrad(aligned, labels, { gamma, out: shifted, reduction: 'none' });
    }
  }
}

/** @param {ws.DType} dtype */
function batchNorm(dtype) {
  for (const shape of [
    [9, 5],
    [2, 3, 77],
    [70, 2, 64],
    [70, 2, 67],
    [600, 16],
    [601, 3],
    [20_001, 2],
    [3, 71, 5],
  ]) {
    const x = make(shape, dtype);
    const layer = new ws.SyncBatchNorm(shape[1], { device, activation: 'relu' });
    const { output, saved } = layer.forward(x);
    layer.backward(output, saved);
    layer.training = false;
    layer.forward(x);
    const mean = ws.syncBnForwardMean(x);
    const { norm, std } = ws.syncBnForwardOutput(x, { mean, variance: ws.syncBnForwardVar(x, mean) });
    ws.syncBnBackwardData(x, { ...ws.syncBnBackwardParam(x, norm), norm, std });
  }
}

function optimizers() {
  const states = FLOATS.flatMap((dtype) =>
    [
      [4096, 0],
      [2051, 0],
      [2051, 1],
    ].map(([size, offset]) => {
      const [value, grad] = [make([size], dtype, offset), make([size], dtype, offset)];
      const [m, v] = [0, 1].map(() => make([size], dtype === 'float64' ? dtype : 'float32'));
      return { value, grad, m, v, copy: make([size], 'float8_e5m2', offset) };
    }),
  );
  for (const optimizer of [new ws.FusedAdam(states), new ws.ShardedAdam(states)]) {
    optimizer.step();
    optimizer.zeroGrad();
  }
  const flag = make([], 'int32');
  states[0].grad.fill(Infinity);
  ws.adamStep(states, { step: 1 });
  ws.reversibleAdamStep(states, { step: 2, flag });
  ws.undoAdamStep(states, { step: 2, onlyIf: flag });
  const [grads, values] = [states.map(({ grad }) => grad), states.map(({ copy }) => copy)];
  ws.checkFinite([...grads, ...values], flag);
  ws.copyMany(grads, values);
}

ws.scope(() => {
  for (const from of DTYPES) for (const to of DTYPES) copies(from, to);
  for (const dtype of FLOATS) for (const visit of [glue, focal, batchNorm]) visit(dtype);
  optimizers();
  const indices = make([5000], 'int32');
  ws.add(indices, ws.countPositives(indices, 2).to({ dtype: 'int32' }));
  for (const length of [16, 8, 4, 2, 1]) ws.indexSelect(make([2, length], 'uint8'), indices);
});
await ws.synchronize(device);
