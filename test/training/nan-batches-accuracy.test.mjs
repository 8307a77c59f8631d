// A whole network on real images: one NaN batch in 60 must cost it next to nothing.
import { readFileSync } from 'node:fs';
import { gunzipSync } from 'node:zlib';
import * as ws from 'warpstep';
import { deviceTest } from '../helpers/devices.mjs';

const WIDTHS = [784, 512, 256, 10];
const [TRAINING, VALIDATION, BATCH] = [8000, 2000, 32];
// One pass over the training images, with four bad batches.
const STEPS = TRAINING / BATCH;

function readIdx(name, headerBytes) {
  const url = new URL(`../../examples/fashion-mnist/data/t10k-${name}-ubyte.gz`, import.meta.url);
  return new Uint8Array(gunzipSync(readFileSync(url)).subarray(headerBytes));
}

class Network {
  constructor(options) {
    this.weights = [0, 1, 2].map((i) =>
      ws.parameter(ws.randn([WIDTHS[i], WIDTHS[i + 1]], { ...options, seed: i, std: (3 * WIDTHS[i]) ** -0.5 })),
    );
    this.norms = [1, 2].map((i) => new ws.SyncBatchNorm(WIDTHS[i], { activation: 'relu', device: options.device }));
    this.bias = ws.parameter(ws.zeros([WIDTHS[3]], options));
    this.parameters = [...this.weights, this.bias, ...this.norms.flatMap((norm) => norm.parameters())];
  }

  forward(images) {
    const inputs = [images];
    const saved = this.norms.map((norm, i) => {
      const pass = norm.forward(ws.matmul(inputs[i], this.weights[i].value));
      inputs.push(pass.output);
      return pass.saved;
    });
    return { logits: ws.matmul(inputs[2], this.weights[2].value, { bias: this.bias.value }), inputs, saved };
  }

  backward(images, labels, gradOutput) {
    const { logits, inputs, saved } = this.forward(images);
    let { grad } = ws.softmaxFocalLossWithGrad(logits, labels, { gradOutput });
    ws.sum(grad, { dim: 0, out: this.bias.grad });
    for (let i = 2; i >= 0; i--) {
      ws.matmul(inputs[i].transpose(), grad, { out: this.weights[i].grad });
      if (i > 0) grad = this.norms[i - 1].backward(ws.matmul(grad, this.weights[i].value.transpose()), saved[i - 1]);
    }
  }
}

async function train(options, lossScale, isBad) {
  const truth = readIdx('labels-idx1', 8);
  const pixels = Float32Array.from(readIdx('images-idx3', 16), (pixel) => pixel / 255);
  const images = ws.tensor(pixels, { ...options, shape: [TRAINING + VALIDATION, WIDTHS[0]] });
  const labels = ws.tensor(truth, { dtype: 'int32', device: options.device });
  const network = new Network(options);
  const optimizer = new ws.FusedAdam(network.parameters, { lossScale });
  for (let step = 0; step < STEPS; step++) {
    // A falling rate ends each run at rest, so that two runs differ by more than noise only if one is harmed.
    optimizer.paramGroups[0].lr = 1e-3 * (1 - step / STEPS);
    ws.scope(() => {
      const [batch, answers] = [images, labels].map((all) => all.slice(0, step * BATCH, (step + 1) * BATCH).to());
      if (isBad(step)) batch.slice(0, 3, 4).slice(1, 400, 401).fill(NaN);
      network.backward(batch, answers, optimizer.lossScale);
      optimizer.step();
    });
  }
  for (const norm of network.norms) norm.training = false;
  const guesses = await ws.scope(() => ws.argmax(network.forward(images.slice(0, TRAINING)).logits)).read('int32');
  const accuracy = guesses.filter((guess, i) => guess === truth[TRAINING + i]).length / VALIDATION;
  return { accuracy, ...(await optimizer.stats()) };
}

for (const [dtype, lossScale] of Object.entries({ float16: 'dynamic', float32: 1 })) {
  deviceTest(`${dtype}: one NaN batch in 60 ends within 0.02 of a clean run's accuracy`, async (t, device) => {
    const clean = await train({ dtype, device }, lossScale, () => false);
    const spoilt = await train({ dtype, device }, lossScale, (step) => step % 60 === 59);
    t.log(clean, spoilt);
    t.true(clean.accuracy > 0.8);
    t.true(spoilt.skippedSteps >= 4);
    t.true(Math.abs(spoilt.accuracy - clean.accuracy) <= 0.02);
  });
}
