// The tuned kernels at sizes that reach their main paths. kernels.py is PyTorch's side.
import * as ws from 'warpstep';
import { type Case, describe } from './case.mjs';

const FLOATS: ws.DType[] = ['float64', 'float32', 'float16', 'bfloat16'];
const ALL_FLOATS: ws.DType[] = [...FLOATS, 'float8_e5m2'];
export const DTYPES: ws.DType[] = [...ALL_FLOATS, 'int64', 'int32', 'int16', 'int8', 'uint8', 'bool', 'complex64'];

function focal(kind: 'sigmoid' | 'softmax', dtype: ws.DType, shape: number[], options: ws.FocalOptions): Case {
  const [rows, classes] = shape;
  const logits = ws.randn(shape, { dtype, seed: 1, std: 3 });
  // The sigmoid loss has one more label: background.
  const limit = kind === 'sigmoid' ? classes + 1 : classes;
  const labels = ws.tensor(Int32Array.from({ length: rows }, (_, row) => limit - 1 - ((row * 7919) % limit)));
  const withGrad = kind === 'sigmoid' ? ws.sigmoidFocalLossWithGrad : ws.softmaxFocalLossWithGrad;
  return describe(kind, { dtype, shape, ...options }, { logits, labels, ...withGrad(logits, labels, options) });
}

const FOCAL_SETTINGS: [number[], ws.FocalOptions][] = [
  [[1001, 80], { gamma: 2, alpha: 0.25, reduction: 'sum' }],
  [[333, 19], { gamma: 1.5, alpha: 0.5, reduction: 'none' }],
  [[65, 1000], { gamma: 0, alpha: 0.75, reduction: 'mean' }],
  [[5, 50257], { gamma: 2, alpha: 0.25, reduction: 'mean' }],
];

export interface BatchNormSettings {
  shape: number[];
  channelsLast?: boolean;
  relu?: boolean;
}

/** A training step, then an evaluation with the running statistics that it left. */
function batchNorm(dtype: ws.DType, settings: BatchNormSettings): Case {
  const { shape, channelsLast, relu } = settings;
  const [x, dy] = [1, 2].map((seed) => {
    const values = ws.add(ws.randn(shape, { dtype, seed, std: 2 }), 1);
    return channelsLast ? values.permute([0, 2, 3, 1]).to().permute([0, 3, 1, 2]) : values;
  });
  const layer = new ws.SyncBatchNorm(shape[1], {
    dtype: dtype === 'float64' ? dtype : 'float32',
    activation: relu ? 'relu' : undefined,
  });
  const [weight, bias] = layer.parameters();
  for (const [i, { value }] of [weight, bias].entries()) value.copyFrom(ws.randn([shape[1]], { seed: 3 + i }));
  const { output, saved } = layer.forward(x);
  const dx = layer.backward(dy, saved);
  layer.training = false;
  const results = { output, dx, dweight: weight.grad, dbias: bias.grad, evaluated: layer.forward(x).output };
  return describe('batch_norm', { dtype, ...settings }, { x, dy, ...results, ...layer.stateDict() });
}

const BATCH_NORM_SETTINGS: BatchNormSettings[] = [
  { shape: [8, 16, 28, 28] },
  { shape: [5, 33, 7, 7], relu: true },
  { shape: [6, 64, 9, 9], channelsLast: true },
  { shape: [128, 100], relu: true },
];

const ADAM_SIZES = [1, 1000, 4099];
const ADAM_STEPS = 5;

function adam(dtype: ws.DType, options: ws.OptimizerOptions & { lossScale: number }): Case {
  const tensors: ws.StateDict = {};
  const parameters = ADAM_SIZES.map((size, i) => {
    tensors[`initial.${i}`] = ws.randn([size], { dtype, seed: i });
    return { value: tensors[`initial.${i}`].to(), grad: ws.empty([size], { dtype }) };
  });
  const optimizer = new ws.FusedAdam(parameters, options);
  for (let step = 0; step < ADAM_STEPS; step++) {
    // The norms run from about 0.3 to 5, so that some steps are clipped and some are not.
    const std = (options.lossScale * 2 ** step) / 256;
    for (const [i, { grad }] of parameters.entries()) {
      tensors[`grad.${step}.${i}`] = ws.randn(grad.shape, { dtype, seed: 10 * (step + 1) + i, std });
      grad.copyFrom(tensors[`grad.${step}.${i}`]);
    }
    optimizer.step();
  }
  for (const [i, { value }] of parameters.entries()) tensors[`value.${i}`] = value;
  const settings = { dtype, ...options, steps: ADAM_STEPS, count: ADAM_SIZES.length };
  return describe('adam', settings, { ...tensors, ...optimizer.stateDict() });
}

const ADAM_SETTINGS: (ws.OptimizerOptions & { lossScale: number })[] = [
  { variant: 'adamw', lr: 0.01, betas: [0.9, 0.999], eps: 1e-8, weightDecay: 0.1, lossScale: 1 },
  { variant: 'adamw', lr: 0.01, betas: [0.9, 0.95], eps: 1e-8, weightDecay: 0.1, lossScale: 1024, maxGradNorm: 1 },
  { variant: 'adam', lr: 0.003, betas: [0.8, 0.99], eps: 1e-6, weightDecay: 0.01, lossScale: 128, maxGradNorm: 1 },
];

const cast = (values: string, source: ws.Tensor, dtypes: ws.DType[]): Case =>
  describe(
    'cast',
    { values, from: source.dtype },
    {
      source,
      ...Object.fromEntries(dtypes.map((dtype) => [dtype, source.to({ dtype })])),
    },
  );

/**
 * PyTorch narrows float64 through float32, which rounds twice, and leaves a float outside an integer's range undefined.
 * These inputs avoid both.
 */
function casts() {
  const shortPatterns = Uint16Array.from({ length: 2 ** 16 }, (_, bits) => bits);
  // Every sign and exponent, on and beside the ties of each narrower format.
  const endings = [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
  const longPatterns = Uint32Array.from([...shortPatterns].flatMap((top) => endings.map((end) => top * 2 ** 16 + end)));
  const from = (bits: Uint8Array | Uint16Array | Uint32Array, dtype: ws.DType): ws.Tensor =>
    ws.fromBytes(bits, { dtype, shape: [bits.length] });
  const inRange = ws.tensor(Float32Array.from({ length: 801 }, (_, i) => i / 8));
  return [
    cast('every bit pattern', from(Uint8Array.from(shortPatterns.subarray(0, 256)), 'float8_e5m2'), ALL_FLOATS),
    cast('every bit pattern', from(shortPatterns, 'float16'), ALL_FLOATS),
    cast('every bit pattern', from(shortPatterns, 'bfloat16'), ALL_FLOATS),
    cast('ties', from(longPatterns, 'float32'), ALL_FLOATS),
    ...DTYPES.map((dtype) => cast('0 to 100', inRange.to({ dtype }), DTYPES)),
  ];
}

export function computeKernels(): Case[] {
  const kinds = ['sigmoid', 'softmax'] as const;
  return [
    ...FLOATS.flatMap((dtype) => [
      ...kinds.flatMap((kind) => FOCAL_SETTINGS.map(([shape, options]) => focal(kind, dtype, shape, options))),
      ...BATCH_NORM_SETTINGS.map((settings) => batchNorm(dtype, settings)),
      ...ADAM_SETTINGS.map((options) => adam(dtype, options)),
    ]),
    ...casts(),
  ];
}
