// From the model's outputs to boxes, with torchvision's settings.
import * as ws from 'warpstep';
import type { Batch } from './batch.mjs';
import { type Box, clipped, type Sample } from './dataset.mjs';
import type { RetinaNet } from './retinanet.mjs';

export interface Detection {
  box: Box;
  label: number;
  score: number;
}

const LOWEST_SCORE = 0.05;
const CANDIDATES_PER_LEVEL = 1000;
const NMS_IOU = 0.5;
const DETECTIONS_PER_IMAGE = 300;
/** Keeps an untrained model's boxes finite. */
const LARGEST_LOG_RATIO = Math.log(1000 / 16);

const LOWEST_LOGIT = Math.log(LOWEST_SCORE / (1 - LOWEST_SCORE));
const rowOf = (rows: Float32Array, index: number, length: number) =>
  rows.subarray(index * length, (index + 1) * length);

/** Undoes matchAnchors' encoding. */
function decode([x1, y1, x2, y2]: Float32Array, [dx, dy, dw, dh]: Float32Array): Box {
  const along = (low: number, high: number, shift: number, logRatio: number) => {
    const centre = (low + high) / 2 + shift * (high - low);
    const half = (Math.exp(Math.min(logRatio, LARGEST_LOG_RATIO)) * (high - low)) / 2;
    return [centre - half, centre + half];
  };
  const [[left, right], [top, bottom]] = [along(x1, x2, dx, dw), along(y1, y2, dy, dh)];
  return [left, top, right, bottom];
}

/** The best pairs of anchor and class on one level of one image. */
function candidatesOf(
  logits: Float32Array,
  offsets: Float32Array,
  anchors: Float32Array,
  classes: number,
): Detection[] {
  const likely: number[] = [];
  for (let at = 0; at < logits.length; at++) if (logits[at] > LOWEST_LOGIT) likely.push(at);
  likely.sort((a, b) => logits[b] - logits[a]);
  return likely.slice(0, CANDIDATES_PER_LEVEL).map((at) => {
    const anchor = Math.floor(at / classes);
    const box = decode(rowOf(anchors, anchor, 4), rowOf(offsets, anchor, 4));
    return { box, label: at % classes, score: 1 / (1 + Math.exp(-logits[at])) };
  });
}

async function suppressOverlaps(candidates: Detection[]): Promise<Detection[]> {
  using kept = ws.scope(() => {
    const boxes = ws.tensor(Float32Array.from(candidates.flatMap(({ box }) => box)), { shape: [candidates.length, 4] });
    const scores = ws.tensor(Float64Array.from(candidates, ({ score }) => score));
    return ws.nms(boxes, scores, {
      iou: NMS_IOU,
      labels: ws.tensor(Int32Array.from(candidates, ({ label }) => label)),
    });
  });
  const flags = await kept.read();
  const survivors = candidates.filter((_, index) => flags[index]);
  return survivors.sort((a, b) => b.score - a.score).slice(0, DETECTIONS_PER_IMAGE);
}

/** Each sample's detections, best first. The model must be in evaluation mode. */
export async function predict(model: RetinaNet, batch: Batch, samples: readonly Sample[]): Promise<Detection[][]> {
  const anchors = model.anchors(batch.height, batch.width);
  const detections: Detection[][] = [];
  for (let first = 0; first < samples.length; first += batch.size) {
    const loaded = samples.slice(first, first + batch.size);
    await batch.load(loaded);
    const reads = ws.scope(() =>
      model.forward(batch.images()).map(async ({ firstAnchor, logits, offsets }) => {
        const [scores, shifts] = await Promise.all([logits.read('float32'), offsets.read('float32')]);
        const rowOfImage = (rows: Float32Array, image: number) => rowOf(rows, image, rows.length / batch.size);
        const own = anchors.subarray(4 * firstAnchor);
        return loaded.map((_, image) =>
          candidatesOf(rowOfImage(scores, image), rowOfImage(shifts, image), own, model.classes),
        );
      }),
    );
    const levels = await Promise.all(reads);
    for (const [image, sample] of loaded.entries()) {
      const candidates = levels.flatMap((level) => level[image]);
      detections.push(
        await suppressOverlaps(candidates.map((found) => ({ ...found, box: clipped(found.box, sample) }))),
      );
    }
  }
  return detections;
}
