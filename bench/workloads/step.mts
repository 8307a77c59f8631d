// A whole training step of a model from examples/detection: forward, loss, backward and AdamW.
import * as ws from 'warpstep';
import type { Module } from 'warpstep/nn';
import { ResNet } from '../../examples/detection/resnet.mjs';
import { RetinaNet } from '../../examples/detection/retinanet.mjs';
import { CHANNELS_LAST, createTensor } from './arguments.mjs';
import type { StepSpec } from './index.mjs';

const DTYPE = 'bfloat16';
const BOXES_PER_IMAGE = 8;

interface Task {
  model: Module;
  loss: () => ws.Tensor;
}

function classification(images: ws.Tensor, { depth, width, classes }: StepSpec): Task {
  const model = new ResNet({ depth, width, classes, dtype: DTYPE });
  const labels = createTensor({ shape: [images.shape[0]], dtype: 'int64', limit: classes }, 0);
  return { model, loss: () => ws.crossEntropy(model.forward(images), labels) };
}

function detection(images: ws.Tensor, { depth, width, classes }: StepSpec): Task {
  const model = new RetinaNet({ depth, width, channels: width, classes, dtype: DTYPE });
  const [batch, , rows, columns] = images.shape;
  const corners = model.anchors(rows, columns);
  const anchors = ws.tensor(corners, { shape: [corners.length / 4, 4] });
  const boxes = createTensor({ shape: [batch, BOXES_PER_IMAGE, 4], dtype: 'float32', values: 'boxes' }, 0);
  const labels = createTensor({ shape: [batch, BOXES_PER_IMAGE], dtype: 'int32', limit: classes }, 0);
  const matches = ws.matchAnchors(anchors, boxes, labels, { classes });
  return { model, loss: () => model.loss(images, matches) };
}

/** `run` gives the loss. The process is expected to end soon after, so nothing is disposed. */
export function createStep(spec: StepSpec) {
  const images = createTensor({ shape: spec.shape, dtype: DTYPE, order: CHANNELS_LAST }, 1);
  const { model, loss } = { resnet: classification, retinanet: detection }[spec.model](images, spec);
  const parameters = model.parameters();
  const optimizer = new ws.FusedAdam(parameters, { lr: 1e-4, weightDecay: 0.05 });
  const run = () => {
    const result = ws.gradients(parameters, loss);
    optimizer.step();
    return result;
  };
  return { images, loss, optimizer, run };
}
