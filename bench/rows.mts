// The workloads of bench/run.mts and the speed that each must reach.
import { gpt2Small, resNet50 } from './models.mjs';
import type { DType } from 'warpstep';
import type { Spec, StepSpec } from './workloads/index.mjs';

/** Met when the time of `versus` (the floor, or PyTorch called or replayed) over ours is at least `ratio`. */
export interface Target {
  ours: 'called' | 'replayed';
  versus: 'floor' | 'called' | 'replayed';
  ratio: number;
}
export interface Row {
  name: string;
  spec: Spec;
  targets: Target[];
}

const ofFloor = (ratio: number): Target => ({ ours: 'called', versus: 'floor', ratio });
const overPyTorch = (ratio: number, versus: 'called' | 'replayed', ours: Target['ours'] = 'called'): Target => ({
  ours,
  versus,
  ratio,
});
const row = (name: string, spec: Spec, ...targets: Target[]): Row => ({ name, spec, targets });

/** The same work as PyTorch's fused AdamW, which does not look for non-finite gradients. */
const adamW = (sizes: number[]): Spec => ({ op: 'adam', sizes, skipNonFinite: false });
const mixedStep = (sizes: number[]): Spec => ({ op: 'adam', sizes, mixed: true });
const focal = (kind: 'sigmoid' | 'softmax', shape: number[], dtype: DType): Spec => ({
  op: 'focal',
  kind,
  shape,
  dtype,
});
const batchNorm = (shape: number[], dtype: DType, channelsLast?: boolean): Spec => ({
  op: 'batchNorm',
  shape,
  dtype,
  channelsLast,
});
const copy = (shape: number[], from: DType, to: DType, permute?: number[]): Spec => ({
  op: 'copy',
  shape,
  from,
  to,
  permute,
});

/** `target` is how many times as fast as PyTorch's best the replayed step must be. */
export interface StepRow {
  name: string;
  spec: StepSpec;
  target: number;
}

export const STEP_ROWS: StepRow[] = [
  {
    name: 'ResNet-50 training',
    spec: { op: 'step', model: 'resnet', depth: 50, shape: [128, 3, 224, 224], classes: 1000 },
    target: 1.3,
  },
  {
    name: 'RetinaNet training',
    spec: { op: 'step', model: 'retinanet', depth: 50, shape: [8, 3, 800, 800], classes: 80 },
    target: 1.25,
  },
];

const SMALL_TENSORS = Array.from({ length: 2000 }, (_, i) => 1000 + (i % 97));
const IMAGES = [128, 256, 56, 56];
const SQUARE = [8192, 8192];

export const ROWS = [
  row('AdamW f32 GPT-2', adamW(gpt2Small()), ofFloor(0.97)),
  row('AdamW f32 ResNet-50', adamW(resNet50()), ofFloor(0.9)),
  row('AdamW f32 2000 tensors', adamW(SMALL_TENSORS), overPyTorch(8, 'replayed')),
  row('mixed step GPT-2', mixedStep(gpt2Small()), ofFloor(0.92)),
  row('mixed step ResNet-50', mixedStep(resNet50()), ofFloor(0.9)),
  row('mixed step 2000 tensors', mixedStep(SMALL_TENSORS), overPyTorch(12, 'replayed')),
  row('sigmoid focal f32 960000x80', focal('sigmoid', [960000, 80], 'float32'), ofFloor(0.9)),
  row('sigmoid focal f16 960000x80', focal('sigmoid', [960000, 80], 'float16'), ofFloor(0.85)),
  row('softmax focal bf16 8192x50257', focal('softmax', [8192, 50257], 'bfloat16'), ofFloor(0.9)),
  row('softmax focal f32 65536x1000', focal('softmax', [65536, 1000], 'float32'), ofFloor(0.9)),
  row('softmax focal f16 4194304x19', focal('softmax', [4194304, 19], 'float16'), ofFloor(0.85)),
  row('batch norm f32 128x256x56x56', batchNorm(IMAGES, 'float32'), ofFloor(0.96)),
  row('batch norm f16 128x256x56x56', batchNorm(IMAGES, 'float16'), ofFloor(0.9)),
  row('batch norm f16 channels-last', batchNorm(IMAGES, 'float16', true), ofFloor(0.9)),
  row('batch norm f16 8x32x512x512', batchNorm([8, 32, 512, 512], 'float16'), ofFloor(0.9)),
  row('batch norm f16 256x2048x7x7', batchNorm([256, 2048, 7, 7], 'float16'), ofFloor(0.9)),
  row('cast f32 to f16 8192x8192', copy(SQUARE, 'float32', 'float16'), ofFloor(0.97)),
  row('cast f32 to e5m2 8192x8192', copy(SQUARE, 'float32', 'float8_e5m2'), ofFloor(0.97)),
  row('transpose f32 8192x8192', copy(SQUARE, 'float32', 'float32', [1, 0]), ofFloor(0.92)),
  row('transpose f16 8192x8192', copy(SQUARE, 'float16', 'float16', [1, 0]), ofFloor(0.9)),
  row('NCHW to NHWC f16', copy(IMAGES, 'float16', 'float16', [0, 2, 3, 1]), ofFloor(0.92)),
  row('uint8 NHWC to f16 NCHW', copy([512, 224, 224, 3], 'uint8', 'float16', [0, 3, 1, 2]), ofFloor(0.9)),
  row('upload 256 MiB pinned', { op: 'upload', shape: [2 ** 26], pinned: true }, overPyTorch(0.95, 'called')),
  row('upload 256 MiB ordinary', { op: 'upload', shape: [2 ** 26], pinned: false }, overPyTorch(1.5, 'called')),
  row(
    'tiny cast',
    { op: 'copy', shape: [16], from: 'float32', to: 'float16', tiny: true },
    overPyTorch(1.25, 'called'),
  ),
  row(
    'example step f16',
    { op: 'example', shape: [128] },
    overPyTorch(10, 'called'),
    overPyTorch(1.5, 'replayed', 'replayed'),
  ),
];

/** The rows of the README's table, and their names there. */
export const HEADLINES = new Map([
  ['ResNet-50 training', 'ResNet-50 training step, 128 × 224²'],
  ['RetinaNet training', 'RetinaNet R50-FPN training step, 8 × 800²'],
  ['AdamW f32 GPT-2', 'AdamW, GPT-2 small'],
  ['mixed step GPT-2', 'Mixed-precision step with clipping, GPT-2 small'],
  ['sigmoid focal f32 960000x80', 'Sigmoid focal loss and gradient, float32'],
  ['softmax focal bf16 8192x50257', 'Softmax focal loss and gradient, 50,257 classes'],
  ['batch norm f16 128x256x56x56', 'Batch norm, forward and backward, float16'],
  ['example step f16', 'One step of the Fashion-MNIST example'],
]);
