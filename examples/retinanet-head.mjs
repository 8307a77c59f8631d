// RetinaNet's classification head, cut down to one hidden layer of 1×1 convolutions, on made-up features.
import * as ws from 'warpstep';

const [ANCHORS, CHANNELS, CLASSES, STEPS] = [2000, 64, 20, 200];
const PRIOR = 0.01;

// As in a real image, nearly every anchor is background (the label CLASSES), and a few are ignored (-1).
const classes = Int32Array.from({ length: ANCHORS }, (_, anchor) => (anchor % 25 ? CLASSES : (anchor / 25) % CLASSES));
const labels = ws.tensor(classes.map((label, anchor) => (anchor % 25 === 1 ? -1 : label)));
// An anchor's features are its class's pattern plus noise.
const patterns = ws.indexSelect(ws.randn([CLASSES + 1, CHANNELS], { seed: 0 }), ws.tensor(classes));

/** @type {(value: ws.Tensor) => ws.Parameter} */
const parameter = (value) => ({ value, grad: ws.zeros(value.shape) });
const tower = parameter(ws.randn([CHANNELS, CHANNELS], { std: CHANNELS ** -0.5, seed: 1 }));
const weight = parameter(ws.randn([CHANNELS, CLASSES], { std: 0.01, seed: 2 }));
// Every class starts at the probability PRIOR, or the background's loss would swamp the first steps.
const bias = parameter(ws.full([CLASSES], -Math.log((1 - PRIOR) / PRIOR)));
const optimizer = new ws.FusedAdam([tower, weight, bias], { lr: 3e-3 });

/** @param {ws.Tensor} features */
function train(features) {
  const hidden = ws.relu(ws.matmul(features, tower.value));
  const logits = ws.matmul(hidden, weight.value, { bias: bias.value });
  // The count stays on the device, and the gradient overwrites the logits.
  const { loss, grad } = ws.sigmoidFocalLossWithGrad(logits, labels, {
    normalizer: ws.countPositives(labels, CLASSES),
    out: logits,
  });
  ws.sum(grad, { dim: 0, out: bias.grad });
  ws.matmul(hidden.transpose(), grad, { out: weight.grad });
  const hiddenGrad = ws.reluBackward(ws.matmul(grad, weight.value.transpose()), hidden);
  ws.matmul(features.transpose(), hiddenGrad, { out: tower.grad });
  optimizer.step();
  return loss;
}

console.log(`training on ${ws.defaultDevice()} (${ws.deviceName()})`);
for (let step = 0; step <= STEPS; step++) {
  const loss = ws.scope(() => train(ws.add(patterns, ws.randn(patterns.shape, { seed: 3 + step }))));
  if (step % 40 === 0) console.log(`step ${step}  loss ${(await loss.item()).toFixed(4)}`);
  loss.dispose();
}
