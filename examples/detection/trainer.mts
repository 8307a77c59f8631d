// The training step, as one graph: normalising, anchor matching, forward, backward and AdamW.
import * as ws from 'warpstep';
import { shuffled } from '../fashion-mnist/dataset.mjs';
import { Batch } from './batch.mjs';
import type { Dataset, Sample } from './dataset.mjs';
import { RetinaNet, type RetinaNetShape } from './retinanet.mjs';

export interface Recipe {
  shape: RetinaNetShape;
  /** Images in a step, over all ranks. */
  batch: number;
  /** The peak, which follows the warm-up. */
  lr: number;
  epochs: number;
  dtype: ws.DType;
}

const WARM_UP_STEPS = 100;
const WEIGHT_DECAY = 0.05;
const MAX_GRAD_NORM = 10;

/** The share of the peak learning rate: it rises along a line, and then falls along a cosine. */
function scheduleAt(step: number, steps: number): number {
  const warmUp = Math.min(WARM_UP_STEPS, Math.ceil(steps / 10));
  return step < warmUp ? (step + 1) / warmUp : (1 + Math.cos((Math.PI * (step - warmUp)) / (steps - warmUp))) / 2;
}

/** Which images a step takes, and its learning rate, follow from the step's number alone, so a run resumes exactly. */
export class Trainer {
  readonly model: RetinaNet;
  readonly optimizer: ws.FusedAdam;
  /** Holds this rank's share of a step's images. */
  readonly batch: Batch;
  readonly imagesPerStep: number;
  readonly stepsPerEpoch: number;
  readonly steps: number;
  /** The steps taken so far. */
  step = 0;
  readonly #samples: readonly Sample[];
  readonly #peakLr: number;
  readonly #group: ws.ProcessGroup;
  #graph: ws.Graph<ws.Tensor> | undefined;
  #plan: { epoch: number; order: Int32Array; mirroring: Int32Array } | undefined;

  constructor({ classes, training, validation }: Dataset, recipe: Recipe, group: ws.ProcessGroup) {
    const { dtype } = recipe;
    [this.#samples, this.#peakLr, this.#group] = [training, recipe.lr, group];
    this.imagesPerStep = Math.max(Math.min(recipe.batch, training.length), group.worldSize);
    this.stepsPerEpoch = Math.max(1, Math.floor(training.length / this.imagesPerStep));
    this.steps = recipe.epochs * this.stepsPerEpoch;
    const share = Math.ceil((this.imagesPerStep - group.rank) / group.worldSize);
    this.batch = new Batch(share, [...training, ...validation], dtype);
    this.model = new RetinaNet({ ...recipe.shape, classes: classes.length, dtype, group });
    this.optimizer = new ws.FusedAdam(this.model.parameters(), {
      weightDecay: WEIGHT_DECAY,
      maxGradNorm: MAX_GRAD_NORM,
      lossScale: dtype === 'float16' ? 'dynamic' : 1,
      group,
    });
  }

  /** Queues the next step. Returns where its loss, over all ranks, will be. */
  async advance(): Promise<ws.Tensor> {
    await this.#loadBatch();
    this.optimizer.paramGroups[0].lr = this.#peakLr * scheduleAt(this.step, this.steps);
    this.#graph ??= this.#capture();
    this.#graph.replay();
    this.step++;
    return this.#graph.result;
  }

  #capture(): ws.Graph<ws.Tensor> {
    const { model, optimizer, batch } = this;
    const corners = model.anchors(batch.height, batch.width);
    using anchors = ws.tensor(corners, { shape: [corners.length / 4, 4] });
    const train = () => {
      const matches = ws.matchAnchors(anchors, batch.boxes, batch.labels, { classes: model.classes });
      const forward = () => model.loss(batch.images(), matches, this.imagesPerStep / this.#group.worldSize);
      const loss = ws.gradients(model.parameters(), forward, { gradOutput: optimizer.lossScale });
      optimizer.step();
      this.#group.allReduce(loss, { op: 'mean' });
      return loss;
    };
    return ws.Graph.capture(() => ws.scope(train));
  }

  #loadBatch(): Promise<void> {
    const { rank, worldSize } = this.#group;
    const count = this.#samples.length;
    const epoch = Math.floor(this.step / this.stepsPerEpoch);
    if (this.#plan?.epoch !== epoch)
      this.#plan = { epoch, order: shuffled(count, 2 * epoch), mirroring: shuffled(count, 2 * epoch + 1) };
    const { order, mirroring } = this.#plan;
    const first = (this.step % this.stepsPerEpoch) * this.imagesPerStep;
    const places = Array.from({ length: this.batch.size }, (_, i) => (first + rank + i * worldSize) % count);
    return this.batch.load(
      places.map((place) => this.#samples[order[place]]),
      places.map((place) => mirroring[place] % 2 === 1),
    );
  }
}
