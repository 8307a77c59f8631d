// A two-layer character transformer with tied embeddings and dropout.
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import { Transformer } from '../../examples/transformer/model.mjs';
import { assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { assertSameBits, bitsOf, peakBytesOf } from '../helpers/kernels.mjs';

const TEXT = 'the quick brown fox jumps over the lazy dog. ';
const ALPHABET = [...new Set(TEXT)];
const [BATCH, CONTEXT] = [8, 8];
const CONFIG = { vocabulary: ALPHABET.length, context: CONTEXT, width: 32, heads: 4, layers: 2, dropout: 0.1 };

const tokenAt = (position) => ALPHABET.indexOf(TEXT[position % TEXT.length]);

class Run {
  constructor(placement, { seed = 0, captured }) {
    nn.manualSeed(seed);
    this.model = new Transformer({ ...CONFIG, ...placement });
    this.optimizer = new ws.FusedAdam(this.model.parameters(), { lr: 0.01, maxGradNorm: 1, lossScale: 'dynamic' });
    this.windows = ws.zeros([BATCH, CONTEXT + 1], { dtype: 'int32', device: placement.device });
    this.graph = captured && ws.Graph.capture(() => this.step(), placement.device);
  }

  step() {
    const { model, optimizer, windows } = this;
    const lossOf = () => ws.crossEntropy(model.forward(windows.slice(1, 0, -1)), windows.slice(1, 1));
    const loss = ws.gradients(model.parameters(), lossOf, { gradOutput: optimizer.lossScale });
    optimizer.step();
    return loss;
  }

  /** The loss of each step. */
  train(from, to) {
    return Array.from({ length: to - from }, (_, i) => {
      const rows = Array.from({ length: BATCH }, (_, row) => 7 * ((from + i) * BATCH + row));
      this.windows.write(rows.flatMap((start) => Array.from({ length: CONTEXT + 1 }, (_, at) => tokenAt(start + at))));
      if (this.graph) this.graph.replay();
      return ws.scope(() => (this.graph ? this.graph.result : this.step()).readSync()[0]);
    });
  }

  get parts() {
    return { model: this.model, optimizer: this.optimizer };
  }

  bits() {
    return bitsOf({ ...this.model.stateDict(), ...this.optimizer.stateDict() });
  }
}

for (const dtype of ['float32', 'bfloat16']) {
  deviceTest(`in ${dtype}, replayed, called, and stopped and resumed, it gives the same bits`, async (t, device) => {
    const [stop, steps] = [3, 8];
    const [called, replayed, stopped] = [false, true, true].map((captured) => new Run({ dtype, device }, { captured }));
    const losses = called.train(0, steps);
    assertSame(t, replayed.train(0, steps), losses, 'replayed');

    const path = checkpointPath(t);
    const early = stopped.train(0, stop);
    await ws.saveState(path, stopped.parts);
    const resumed = new Run({ dtype, device }, { seed: 1, captured: true });
    await ws.loadState(path, resumed.parts);
    assertSame(t, [...early, ...resumed.train(stop, steps)], losses, 'resumed');

    t.like(await called.optimizer.stats(), { steps });
    const expected = await called.bits();
    for (const run of [replayed, resumed]) assertSameBits(t, await run.bits(), expected);
  });
}

deviceTest('as one graph, it learns its text', (t, device) => {
  const run = new Run({ device }, { captured: true });
  const losses = run.train(0, 120);
  t.true(Math.abs(losses[0] - Math.log(ALPHABET.length)) < 0.2, `the first loss is ${losses[0]}`);
  t.is(run.model.head.weight, run.model.tokens.weight);

  // Each character must come from those before it, so a model that had looked ahead would fail here.
  run.model.eval();
  let text = 'quick';
  while (text.length < 25) {
    const tokens = [...text.slice(-CONTEXT)].map((character) => ALPHABET.indexOf(character));
    const logits = run.model.forward(ws.tensor([tokens], { dtype: 'int32', device }));
    text += ALPHABET[ws.argmax(logits).readSync().at(-1)];
  }
  t.is(text, 'quick brown fox jumps ove');
});

deviceTest('a captured step takes no more than 10% more memory than a called one', async (t, device) => {
  const run = new Run({ device }, { captured: false });
  run.train(0, 1);
  // On a new stream, so that the call has to find scratch memory, as the capture does.
  const stream = new ws.Stream(device);
  const called = await peakBytesOf(device, () => ws.withStream(stream, () => run.step().dispose()));
  const captured = await peakBytesOf(device, () => ws.Graph.capture(() => run.step(), device).replay());
  t.true(captured <= 1.1 * called, `${captured} bytes against ${called}`);
});
