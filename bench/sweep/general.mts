// Calls of the general ops.
import { CHANNELS_LAST, type TensorSpec } from '../workloads/arguments.mjs';
import { sizeOf } from '../workloads/data.mjs';
import { bytesPerElement } from '../workloads/reference.mjs';
import { type CaseBuilder, FLOATS, tensor, type Traits } from './builder.mjs';

const [VOCABULARY, PADDED_VOCABULARY] = [50257, 50304];

/** Logits whose rows were padded to a multiple of 64 for the matrix product that made them. */
export function paddedVocabulary(cases: CaseBuilder): TensorSpec {
  const logits = cases.batchOf([VOCABULARY], { dtype: 'bfloat16' });
  return { ...logits, padded: logits.shape.with(1, logits.shape[1] + PADDED_VOCABULARY - VOCABULARY) };
}

/** [batch, heads, time, 64], cut from the output of a fused query, key and value projection. */
function slicedHeads(cases: CaseBuilder, share = 1): TensorSpec {
  const shape = cases.shape([12, 256, 64], 'bfloat16', share);
  return tensor(shape, 'bfloat16', { order: [0, 2, 1, 3], padded: shape.with(1, 3 * shape[1]) });
}

export function featureMap(cases: CaseBuilder, more?: Partial<TensorSpec>): TensorSpec {
  const side = cases.between(14, 80);
  return cases.batchOf([8 * cases.between(4, 64), side, side + 1], more);
}

const UNARY: Record<string, Traits & { positive?: boolean; transcendental?: boolean }> = {
  relu: { rereads: 'output' },
  neg: {},
  abs: { rereads: 'inputs' },
  exp: { rereads: 'output', transcendental: true },
  log: { rereads: 'inputs', transcendental: true, positive: true },
  sqrt: { rereads: 'output', transcendental: true, positive: true },
  sigmoid: { rereads: 'output', transcendental: true },
  tanh: { rereads: 'output', transcendental: true },
  silu: { rereads: 'inputs', transcendental: true },
  gelu: { rereads: 'inputs', transcendental: true },
};

export function unary(cases: CaseBuilder) {
  for (const [op, { positive, transcendental, rereads }] of Object.entries(UNARY)) {
    const values = positive ? 'positive' : undefined;
    for (const dtype of FLOATS) {
      const x = cases.batchOf([cases.between(100, 5000)], { dtype, values });
      cases.add(op, '', [x], { rereads, computeBound: transcendental && dtype === 'float64' });
    }
    cases.add(op, 'all NaN', [cases.batchOf([1024], { bad: 'all' })], { forwardOnly: true });
  }
  const traits: Traits = { rereads: 'inputs' };
  cases.add('gelu', 'tanh', [cases.batchOf([3072], { dtype: 'bfloat16' }), { approximate: 'tanh' }], traits);
  cases.add('silu', 'channels-last', [featureMap(cases, { order: CHANNELS_LAST })], traits);
  cases.add('relu', 'sliced heads', [slicedHeads(cases)], traits);
  const x = cases.batchOf([1000]);
  cases.add('clamp', '', [x, { min: -0.75, max: 1.5 }], traits);
  cases.add('pow', 'of 2', [x, 2], traits);
  cases.add('pow', 'of 1.5', [{ ...x, values: 'positive' }, 1.5], traits);
  cases.add('reluBackward', '', [x, x], { forwardOnly: true });
}

const BINARY: Record<string, Traits> = {
  add: {},
  sub: {},
  mul: { rereads: 'inputs' },
  div: { rereads: 'inputs' },
  maximum: { rereads: 'inputs' },
  minimum: { rereads: 'inputs' },
  less: { forwardOnly: true },
  greater: { forwardOnly: true },
  lessEqual: { forwardOnly: true },
  greaterEqual: { forwardOnly: true },
  notEqual: { forwardOnly: true },
  equal: { forwardOnly: true },
};

export function binary(cases: CaseBuilder) {
  const second = (shape: number[], { dtype }: TensorSpec, more?: Partial<TensorSpec>) =>
    tensor(shape, dtype, { values: 'positive', ...more });
  for (const [op, traits] of Object.entries(BINARY)) {
    for (const dtype of FLOATS) {
      const a = cases.batchOf([cases.between(100, 5000)], { dtype });
      cases.add(op, '', [a, second(a.shape, a)], traits);
    }
    cases.add(op, 'and a number', [cases.batchOf([777]), 0.375], traits);
  }
  for (const op of ['add', 'mul']) {
    const traits = BINARY[op];
    for (const width of [3072, cases.between(3, 2000)]) {
      const a = cases.batchOf([width]);
      cases.add(op, 'and a row', [a, second([a.shape[1]], a)], traits);
      cases.add(op, 'and a column', [a, second([a.shape[0], 1], a)], traits);
    }
    for (const order of [undefined, CHANNELS_LAST]) {
      const map = featureMap(cases, { order });
      const layout = order ? 'channels-last' : 'NCHW';
      cases.add(op, `${layout} and channels`, [map, second([map.shape[1], 1, 1], map)], traits);
      cases.add(op, `${layout} and channels-last`, [map, second(map.shape, map, { order: CHANNELS_LAST })], traits);
    }
    const heads = slicedHeads(cases);
    cases.add(op, 'sliced heads', [heads, second(heads.shape.slice(2), heads)], traits);
    const narrow = cases.batchOf([768], { dtype: 'bfloat16' });
    cases.add(op, 'and float32', [narrow, tensor(narrow.shape, 'float32')], traits);
    const integers = cases.batchOf([1000], { dtype: 'int32', limit: 1000 });
    cases.add(op, '', [integers, integers], { forwardOnly: true });
  }
  for (const dtype of FLOATS) {
    const a = cases.batchOf([cases.between(100, 5000)], { dtype });
    cases.add('where', dtype, [tensor(a.shape, 'bool'), a, a]);
  }
  const scores = cases.batchOf([12, 256, 256], { dtype: 'bfloat16' });
  cases.add('where', 'attention mask', [tensor(scores.shape.slice(2), 'bool'), scores, -1024]);
}

export function reductions(cases: CaseBuilder) {
  for (const op of ['sum', 'mean', 'max', 'min', 'argmax', 'argmin']) {
    const givesIndices = op.startsWith('arg');
    const traits: Traits = { forwardOnly: givesIndices, rereads: ['max', 'min'].includes(op) ? 'inputs' : undefined };
    const over = (dim: number | number[], x: TensorSpec, note = '') => {
      cases.add(op, `dim ${String(dim)} ${note}`.trim(), [x, { dim }], traits);
    };
    for (const dtype of FLOATS) over(-1, cases.batchOf([cases.between(200, 20000)], { dtype }));
    for (const width of [19, 32, cases.between(2, 200)]) over(-1, cases.batchOf([width]));
    for (const width of [3072, cases.between(2, 2000)]) over(0, cases.batchOf([width]));
    over(0, cases.batchOf([], { dtype: 'float32' }));
    over(1, cases.batchOf([19, 256, 512]));
    over(-1, paddedVocabulary(cases), 'padded');
    cases.add(op, 'all NaN', [cases.batchOf([1024], { bad: 'all' }), { dim: -1 }], { forwardOnly: true });
    if (givesIndices) continue;
    cases.add(op, 'of everything', [cases.batchOf([1001])], traits);
    for (const order of [undefined, CHANNELS_LAST]) {
      over([2, 3], featureMap(cases, { order }), order && 'channels-last');
      over([0, 2, 3], featureMap(cases, { order }), order && 'channels-last');
    }
  }
}

export function softmax(cases: CaseBuilder) {
  const traits: Traits = { rereads: 'output' };
  for (const dtype of FLOATS) {
    const x = cases.batchOf([cases.between(200, 8000)], { dtype });
    cases.add('softmax', '', [x], { ...traits, computeBound: dtype === 'float64' });
  }
  for (const width of [19, 1024, VOCABULARY, cases.between(2, 200), cases.between(8000, 260000)])
    cases.add('softmax', '', [cases.batchOf([width])], traits);
  for (const width of [19, 1000, VOCABULARY]) cases.add('logSoftmax', '', [cases.batchOf([width])], traits);
  cases.add('softmax', 'padded', [paddedVocabulary(cases)], traits);
  cases.add('softmax', 'dim 1', [cases.batchOf([19, 256, 512]), { dim: 1 }], traits);
  cases.add('softmax', 'dim 1 channels-last', [featureMap(cases, { order: CHANNELS_LAST }), { dim: 1 }], traits);
  cases.add('softmax', 'all NaN', [cases.batchOf([1024], { bad: 'all' })], traits);
}

export function layerNorm(cases: CaseBuilder) {
  const add = (x: TensorSpec, note = '') => {
    const affine = tensor([x.shape[1]], x.dtype);
    cases.add('layerNorm', note, [x, { weight: affine, bias: affine }], { rereads: 'inputs' });
  };
  for (const dtype of FLOATS) add(cases.batchOf([768], { dtype }));
  for (const width of [64, 4096, cases.between(30, 1000), cases.between(1000, 16000)]) add(cases.batchOf([width]));
  add(cases.batchOf([1024], { bad: 'all' }), 'all NaN');
}

export function indexing(cases: CaseBuilder) {
  const select = (picked: TensorSpec, tableRows: number, indices?: Partial<TensorSpec>) => {
    const [count, ...row] = picked.shape;
    const rows = cases.extent(tableRows);
    const args = [tensor([rows, ...row], picked.dtype), tensor([count], 'int64', { limit: rows, ...indices })];
    // A row that is picked twice need not be read twice.
    const bytesWith = (moved: number) => (count + moved) * sizeOf(row) * bytesPerElement(picked.dtype) + 8 * count;
    const traits = { bytes: bytesWith(Math.min(count, rows)), backwardBytes: bytesWith(rows) };
    cases.add('indexSelect', `${count} ${indices ? 'bad ' : ''}rows`, args, traits);
  };
  for (const dtype of FLOATS) select(cases.batchOf([768], { dtype }), VOCABULARY);
  select(cases.batchOf([384]), 65);
  select(cases.batchOf([cases.between(8, 500)]), 60000);
  select(cases.batchOf([768]), VOCABULARY, { bad: 'all' });

  for (const dtype of FLOATS) {
    const part = cases.batchOf([cases.between(20, 2000)], { dtype });
    cases.add('concat', 'dim 1', [[part, part], { dim: 1 }]);
  }
  const rows = cases.batchOf([1001]);
  // Each part's gradient is a view of the result's.
  cases.add('concat', 'dim 0', [[rows, rows, rows]], { backwardBytes: 0 });
  const map = featureMap(cases, { order: CHANNELS_LAST });
  cases.add('concat', 'dim 1 channels-last', [[map, map], { dim: 1 }]);
}

export function matmul(cases: CaseBuilder) {
  const traits: Traits = { computeBound: true };
  const linear = (inputs: number, outputs: number, dtype = cases.dtype()) => {
    const [rows, columns] = cases.shape([outputs], dtype, 0.25);
    const depth = cases.extent(inputs);
    const [x, weight] = [tensor([rows, depth], dtype), tensor([depth, columns], dtype, { order: [1, 0] })];
    cases.add('matmul', `by ${columns} columns`, [x, weight], traits);
    cases.add('matmul', `by ${columns} columns, bias`, [x, weight, { bias: tensor([columns], dtype) }], traits);
  };
  for (const dtype of FLOATS) linear(768, 3072, dtype);
  linear(cases.between(100, 2000), cases.between(1000, 4000));
  const queries = slicedHeads(cases, 0.1);
  const [batch, heads, time, width] = queries.shape;
  const keys = tensor([batch, heads, width, time], 'bfloat16', {
    order: [0, 3, 1, 2],
    padded: [batch, 3 * heads, width, time],
  });
  cases.add('matmul', 'sliced heads by keys', [queries, keys], traits);
  cases.add('matmul', 'by sliced values', [tensor([batch, heads, time, time], 'bfloat16'), queries], traits);
}

export function randomNumbers(cases: CaseBuilder) {
  for (const dtype of FLOATS) {
    const shape = cases.shape([1000], dtype);
    const [note, traits] = [`${dtype} ${shape.join('x')}`, { forwardOnly: true, computeBound: true }];
    for (const op of ['rand', 'randn']) cases.add(op, note, [shape, { dtype }], traits);
    cases.add('randn', `${note} seeded`, [shape, { dtype, seed: 1 }], traits);
    cases.add('dropout', '', [tensor(shape, dtype), { p: 0.1 }], { computeBound: true });
  }
}

export function copies(cases: CaseBuilder) {
  const forwardOnly = true;
  for (const dtype of FLOATS) {
    const x = cases.batchOf([1001], { dtype });
    cases.add('to', 'to float32', [x, { dtype: 'float32' }]);
    cases.add('fill', '', [x, 1], { forwardOnly });
  }
  for (const dtype of ['bool', 'uint8', 'int32', 'int64'] as const)
    cases.add('to', 'to bfloat16', [cases.batchOf([1001], { dtype }), { dtype: 'bfloat16' }], { forwardOnly });
  const crops = cases.batchOf([3, 224, 224], { dtype: 'uint8', limit: 256, order: CHANNELS_LAST });
  const padded = crops.shape.map((extent, dim) => (dim < 2 ? extent : extent + 32));
  cases.add('to', 'cropped image to bfloat16', [{ ...crops, padded }, { dtype: 'bfloat16' }], { forwardOnly });
  cases.add('to', 'sliced heads', [slicedHeads(cases)]);
  cases.add('to', 'from channels-last', [featureMap(cases, { order: CHANNELS_LAST })]);
  const shape = cases.shape([1001], 'float32');
  cases.add('zeros', shape.join('x'), [shape], { forwardOnly });
  cases.add('full', shape.join('x'), [shape, 3], { forwardOnly });
}
