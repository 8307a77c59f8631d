// Calls of the ops on images and boxes.
import type { DType } from 'warpstep';
import { CHANNELS_LAST, type Options, type TensorSpec } from '../workloads/arguments.mjs';
import { sizeOf } from '../workloads/data.mjs';
import { bytesPerElement } from '../workloads/reference.mjs';
import { type CaseBuilder, FLOATS, tensor } from './builder.mjs';
import { featureMap } from './general.mjs';

const LAYOUTS = [CHANNELS_LAST, undefined];
const layoutOf = ({ order }: TensorSpec) => (order ? 'channels-last' : 'NCHW');
const bytesOf = ({ shape, dtype }: TensorSpec) => sizeOf(shape) * bytesPerElement(dtype);

export function convolution(cases: CaseBuilder) {
  const add = (item: number[], outputs: number, size: number, options: Options, more?: Partial<TensorSpec>) => {
    const { dtype = 'bfloat16', order } = { order: CHANNELS_LAST, ...more };
    const x = tensor(cases.shape(item, dtype, 0.125), dtype, { order, ...more });
    const depthwise = options.groups !== undefined;
    const channels = cases.extent(outputs);
    const weight = tensor([channels, depthwise ? 1 : x.shape[1], size, size], dtype, { order });
    const all = {
      padding: size >> 1,
      ...options,
      ...(depthwise && { groups: channels }),
      ...(options.bias && { bias: tensor([channels], dtype) }),
    };
    const note = [layoutOf(x), `${size}x${size} to ${channels}`, ...Object.keys(options)].join(' ');
    cases.add('conv2d', note, [x, weight, all], { computeBound: true });
  };
  for (const dtype of FLOATS) add([128, 28, 28], 128, 3, {}, { dtype });
  add([128, 28, 28], 128, 3, {}, { order: undefined });
  add([3, 224, 224], 64, 7, { stride: 2 }, { constant: true });
  add([256, 56, 56], 64, 1, {});
  add([256, 50, 50], 256, 3, { bias: true, activation: 'relu' });
  add([256, 50, 50], 36, 3, { bias: true });
  add([96, 56, 56], 96, 3, { groups: true });
  add([cases.between(20, 300), 31, 33], cases.between(20, 300), 3, {});
}

export function resampling(cases: CaseBuilder) {
  const add = (dtype: DType, order: number[] | undefined) => {
    const x = cases.batchOf([64, 112, 112], { dtype, order });
    cases.add('maxPool2d', `${layoutOf(x)} 3 by 2`, [x, { size: 3, stride: 2, padding: 1 }]);
    const coarse = tensor(cases.shape([256, 50, 50], dtype, 0.25), dtype, { order });
    cases.add('upsampleNearest2d', layoutOf(x), [coarse, { size: 2 * coarse.shape[2] }]);
  };
  for (const dtype of FLOATS) add(dtype, CHANNELS_LAST);
  add(cases.dtype(), undefined);
  for (const order of LAYOUTS) {
    const x = featureMap(cases, { order });
    cases.add('maxPool2d', `${layoutOf(x)} 2 by 2`, [x, { size: 2 }]);
    const size = x.shape.slice(2).map((side) => 2 * side - 1);
    cases.add('upsampleNearest2d', `${layoutOf(x)} to odd`, [x, { size }]);
  }
}

export function batchNorm(cases: CaseBuilder) {
  const add = (x: TensorSpec, note = '', options: Options = {}) => {
    // As in the rows: each pass reads its inputs once for the sums and once for the result. A residual is read once.
    const [bytes, backwardBytes] = [3, 5].map((passes) => (passes + (options.residual ? 1 : 0)) * bytesOf(x));
    const name = `${layoutOf(x)} ${note}`.trim();
    cases.add('SyncBatchNorm', name, [x, options], { bytes, backwardBytes });
  };
  for (const order of LAYOUTS) {
    for (const dtype of FLOATS) add(featureMap(cases, { dtype, order }));
    const x = featureMap(cases, { order });
    add(x, 'relu', { activation: 'relu' });
    add(x, 'residual relu', { activation: 'relu', residual: x });
    add(featureMap(cases, { dtype: 'float32', order, bad: 'one' }), 'one NaN');
  }
  add(cases.batchOf([96, 75, 75], { dtype: 'float16' }));

  const x = featureMap(cases, { dtype: 'float32' });
  const perChannel = tensor([x.shape[1]], 'float32', { values: 'positive' });
  const stages = {
    syncBnForwardMean: [x],
    syncBnForwardVar: [x, perChannel],
    syncBnForwardOutput: [x, { mean: perChannel, variance: perChannel, weight: perChannel, bias: perChannel }],
    syncBnBackwardParam: [x, x],
    syncBnBackwardData: [
      x,
      { weight: perChannel, weightGrad: perChannel, biasGrad: perChannel, norm: x, std: perChannel },
    ],
  };
  for (const [op, args] of Object.entries(stages)) cases.add(op, '', args, { forwardOnly: true });
}

export function boxes(cases: CaseBuilder) {
  const traits = { forwardOnly: true, computeBound: true };
  const boxesOf = (...shape: number[]) => tensor([...shape, 4], 'float32', { values: 'boxes' });
  const labelsOf = (...shape: number[]) => tensor(shape, 'int32', { limit: 4 });
  // Enough that every box overlaps one. torchvision matches a box that overlaps none to all of them.
  const anchors = Math.max(400, cases.shape([4], 'float32', 0.01)[0]);
  for (const count of [8, cases.extent(cases.between(20, 200))]) {
    const args = [boxesOf(anchors), boxesOf(8, count), labelsOf(8, count), { classes: 4 }];
    cases.add('matchAnchors', `${count} boxes`, args, traits);
  }
  const count = 100 + (anchors >> 5);
  const candidates = [boxesOf(count), tensor([count], 'float32')];
  cases.add('nms', '', [...candidates, { iou: 0.3 }], traits);
  cases.add('nms', 'labels', [...candidates, { iou: 0.3, labels: labelsOf(count) }], traits);
}
