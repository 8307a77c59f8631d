// Calls of the losses.
import { CHANNELS_LAST, type Options, type TensorSpec } from '../workloads/arguments.mjs';
import { type CaseBuilder, FLOATS, tensor } from './builder.mjs';
import { paddedVocabulary } from './general.mjs';

const SEGMENTATION = [19, 256, 512];

export function classLosses(cases: CaseBuilder) {
  for (const op of ['sigmoidFocalLoss', 'softmaxFocalLoss', 'crossEntropy']) {
    const sigmoid = op === 'sigmoidFocalLoss';
    // A mean's gradient would underflow in float16.
    const reduction = 'sum';
    const add = (logits: TensorSpec, note = '', options: Options = {}, more?: Partial<TensorSpec>, callee = op) => {
      // Every shape here has its classes in dim 1. The sigmoid loss has one more label: background.
      const limit = logits.shape[1] + Number(sigmoid);
      const labels = tensor(logits.shape.toSpliced(1, 1), 'int64', { limit, ...more });
      cases.add(callee, note, [logits, labels, { reduction, ...options }], {
        rereads: 'inputs',
        forwardOnly: callee !== op,
        computeBound: logits.dtype === 'float64',
      });
    };
    const usual = sigmoid ? 80 : 1000;
    for (const dtype of FLOATS) add(cases.batchOf([usual], { dtype }));
    for (const classes of [cases.between(2, 64), cases.between(64, 8000), cases.between(8000, 260000)])
      add(cases.batchOf([classes]));
    add(cases.batchOf([usual]), '', {}, {}, `${op}WithGrad`);
    add(cases.batchOf([usual]), 'unreduced', { reduction: 'none' });
    add(cases.batchOf([usual], { dtype: 'float32' }), 'mean', { reduction: 'mean' });
    add(paddedVocabulary(cases), 'padded');
    for (const item of [SEGMENTATION, [21, 513, 513], [150, 128, 128]]) add(cases.batchOf(item), 'dim 1', { dim: 1 });
    add(cases.batchOf(SEGMENTATION), 'dim 1, ignoreIndex', { dim: 1, ignoreIndex: 3 }, { dtype: 'uint8' });
    add(cases.batchOf(SEGMENTATION, { order: CHANNELS_LAST }), 'dim 1 channels-last', { dim: 1 });
    for (const item of [[usual], [cases.between(2, 200)], SEGMENTATION]) {
      const logits = cases.batchOf(item);
      add(logits, 'soft targets', { dim: 1 }, { ...logits, values: 'probabilities', constant: true });
    }
    add(cases.batchOf([usual], { bad: 'all' }), 'all NaN');
    add(cases.batchOf([usual]), 'bad labels', {}, { bad: 'all' });
    if (op !== 'crossEntropy') add(cases.batchOf([usual]), 'gamma 1.5, no alpha', { gamma: 1.5, alpha: null });
    else {
      add(cases.batchOf([50257]), 'smoothed', { labelSmoothing: 0.1 });
      const logits = cases.batchOf([usual], { dtype: 'float32' });
      const weight = tensor([logits.shape[1]], 'float32', { values: 'positive', constant: true });
      add(logits, 'smoothed, weighted', { labelSmoothing: 0.1, weight, reduction: 'mean' });
    }
  }
  for (const dtype of ['int32', 'int64'] as const)
    cases.add('countPositives', '', [cases.batchOf([], { dtype, limit: 160 }), 80], { forwardOnly: true });
}

export function regressionLosses(cases: CaseBuilder) {
  const add = (x: TensorSpec, note: string, options: Options) => {
    const target = tensor(x.shape, x.dtype, { constant: true });
    cases.add('smoothL1Loss', note, [x, target, { reduction: 'sum', ...options }], { rereads: 'inputs' });
  };
  for (const dtype of FLOATS) add(cases.batchOf([cases.between(4, 1000)], { dtype }), '', {});
  const boxes = cases.batchOf([4]);
  const weight = tensor([boxes.shape[0], 1], boxes.dtype, { values: 'positive', constant: true });
  add(boxes, 'weighted', { beta: 0.125, weight });
  add(boxes, 'unreduced', { reduction: 'none' });
}
