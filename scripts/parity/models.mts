// The loss and every gradient of the examples' models, at full depth and width on small inputs.
import * as ws from 'warpstep';
import type { Module } from 'warpstep/nn';
import { ResNet } from '../../examples/detection/resnet.mjs';
import { RetinaNet } from '../../examples/detection/retinanet.mjs';
import { Transformer } from '../../examples/transformer/model.mjs';
import { type Case, describe, prefixed } from './case.mjs';

const channelsLast = (images: ws.Tensor, dtype: ws.DType) =>
  images.permute([0, 2, 3, 1]).to({ dtype }).permute([0, 3, 1, 2]);

/**
 * Norms start at 1 and biases at 0, where leaving one out would not show. The last norm of each residual block is
 * scaled down, as training does it: at 1, a deep network magnifies bfloat16's rounding until no gradient is left.
 */
function perturb(model: Module) {
  for (const [seed, [name, { value }]] of [...model.namedParameters()].entries()) {
    if (value.shape.length > 1) continue;
    ws.add(value, ws.randn(value.shape, { dtype: value.dtype, seed, std: 0.1 }), { out: value });
    if (name.endsWith('bn3.weight')) ws.mul(value, 0.1, { out: value });
  }
}

/** One set of weights, run in bfloat16 and in float64. The float64 run's state shows its running statistics. */
function inBothDtypes<M extends Module>(
  create: (dtype: ws.DType) => M,
  lossOf: (model: M, dtype: ws.DType) => ws.Tensor,
) {
  const [narrow, wide] = [create('bfloat16'), create('float64')];
  perturb(narrow);
  const initial = Object.fromEntries(Object.entries(narrow.stateDict()).map(([name, tensor]) => [name, tensor.to()]));
  wide.loadStateDict(initial);

  function run(model: M, dtype: ws.DType) {
    const loss = ws.gradients(model.parameters(), () => lossOf(model, dtype));
    const grads = [...model.namedParameters()].map(([name, { grad }]) => [name, grad] as const);
    const statistics = Object.entries(model.stateDict()).filter(([name]) => name.includes('running_'));
    return prefixed(dtype, { loss, ...Object.fromEntries([...grads, ...statistics]) });
  }
  return { ...prefixed('initial', initial), ...run(narrow, 'bfloat16'), ...run(wide, 'float64') };
}

export function computeTransformer(): Case[] {
  const config = { vocabulary: 65, context: 24, width: 64, heads: 4, layers: 2, dropout: 0 };
  const [batch, time] = [3, 19];
  const text = Int32Array.from({ length: batch * (time + 1) }, (_, i) => (i * i + 7 * i) % config.vocabulary);
  const all = ws.tensor(text, { shape: [batch, time + 1] });
  const [tokens, labels] = [all.slice(1, 0, time), all.slice(1, 1)];
  const results = inBothDtypes(
    (dtype) => new Transformer({ ...config, dtype }),
    (model) => ws.crossEntropy(model.forward(tokens), labels),
  );
  return [describe('transformer', config, { tokens, labels, ...results })];
}

export function computeResNet(): Case[] {
  const settings = { depth: 50, classes: 10 } as const;
  const images = ws.randn([4, 3, 64, 64], { dtype: 'bfloat16', seed: 1 });
  const labels = ws.tensor([3, 0, 9, 3], { dtype: 'int64' });
  const results = inBothDtypes(
    (dtype) => new ResNet({ ...settings, dtype }),
    (model, dtype) => ws.crossEntropy(model.forward(channelsLast(images, dtype)), labels),
  );
  return [describe('resnet', settings, { images, labels, ...results })];
}

/** Three boxes, of which one is too thin for any anchor to pass the threshold; one box; and none. */
const BOXES = [
  [[4, 6, 50.5, 44], [30, 10, 90, 60.25], [70, 2, 76, 60]],
  [[10.75, 20, 48, 52], [0, 0, 0, 0], [0, 0, 0, 0]],
  [[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]],
]; // prettier-ignore
const BOX_LABELS = [[0, 4, 2], [1, -1, -1], [-1, -1, -1]]; // prettier-ignore

export function computeRetinaNet(): Case[] {
  const settings = { depth: 50, classes: 5 } as const;
  const [height, width] = [64, 96];
  const images = ws.randn([BOXES.length, 3, height, width], { dtype: 'bfloat16', seed: 1 });
  const [boxes, labels] = [ws.tensor(BOXES), ws.tensor(BOX_LABELS, { dtype: 'int32' })];
  const results = inBothDtypes(
    (dtype) => new RetinaNet({ ...settings, dtype }),
    (model, dtype) => {
      const wide = dtype === 'float64' ? dtype : 'float32';
      const anchors = ws.tensor(model.anchors(height, width), { dtype: wide }).reshape([-1, 4]);
      const matches = ws.matchAnchors(anchors, boxes.to({ dtype: wide }), labels, { classes: settings.classes });
      return model.loss(channelsLast(images, dtype), matches);
    },
  );
  return [describe('retinanet', settings, { images, boxes, labels, ...results })];
}
