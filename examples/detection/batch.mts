// A batch of one fixed shape on the device, so that one graph serves every step.
import * as ws from 'warpstep';
import type { Sample } from './dataset.mjs';

// ImageNet's, as torchvision's weights expect.
const MEAN = [0.485, 0.456, 0.406].map((mean) => 255 * mean);
const STD = [0.229, 0.224, 0.225].map((std) => 255 * std);
const COARSEST_STRIDE = 32;
const NO_BOX = -1;

export class Batch {
  readonly height: number;
  readonly width: number;
  /** [size, most boxes, 4] */
  readonly boxes: ws.Tensor;
  /** [size, most boxes], padded with -1. */
  readonly labels: ws.Tensor;
  readonly #bytes: ws.Tensor;
  readonly #mean: ws.Tensor;
  readonly #std: ws.Tensor;
  readonly #canvases: Uint8Array;
  /** One canvas of the mean colour, which normalises to about 0. */
  readonly #blank: Uint8Array;

  /** Has room for any `size` of the `samples`. */
  constructor(
    readonly size: number,
    samples: readonly Sample[],
    readonly dtype: ws.DType,
  ) {
    const most = (measure: (sample: Sample) => number) =>
      samples.reduce((max, sample) => Math.max(max, measure(sample)), 1);
    this.height = COARSEST_STRIDE * most(({ height }) => Math.ceil(height / COARSEST_STRIDE));
    this.width = COARSEST_STRIDE * most(({ width }) => Math.ceil(width / COARSEST_STRIDE));
    this.labels = ws.zeros([size, most(({ objects }) => objects.length)], { dtype: 'int32' });
    this.boxes = ws.zeros([...this.labels.shape, 4], { dtype: dtype === 'float64' ? dtype : 'float32' });
    this.#bytes = ws.zeros([size, this.height, this.width, 3], { dtype: 'uint8' });
    [this.#mean, this.#std] = [MEAN, STD].map((values) => ws.tensor(values, { dtype: this.boxes.dtype }));
    this.#canvases = new Uint8Array(this.#bytes.size);
    this.#blank = new Uint8Array(this.height * this.width * 3).map((_, at) => Math.round(MEAN[at % 3]));
  }

  /**
   * Queues the upload of up to `size` samples, each at the top left of its canvas. It does not wait for the device, so
   * the host prepares a batch while the device trains on the ones before.
   */
  async load(samples: readonly Sample[], mirrored: readonly boolean[] = []): Promise<void> {
    const images = await Promise.all(samples.map((sample) => sample.pixels()));
    const boxes = new Float64Array(this.boxes.size);
    const labels = new Int32Array(this.labels.size).fill(NO_BOX);
    samples.forEach((sample, index) => {
      this.#paint(index, sample, images[index], mirrored[index]);
      sample.objects.forEach(({ box: [x1, y1, x2, y2], label }, place) => {
        const at = index * this.labels.shape[1] + place;
        boxes.set(mirrored[index] ? [sample.width - x2, y1, sample.width - x1, y2] : [x1, y1, x2, y2], 4 * at);
        labels[at] = label;
      });
    });
    this.#bytes.write(this.#canvases);
    this.boxes.write(boxes);
    this.labels.write(labels);
  }

  /** The loaded images as the model takes them: normalised, [size, 3, height, width] and channels-last. */
  images(): ws.Tensor {
    return ws.scope(() => {
      const normalised = ws.div(ws.sub(this.#bytes.to({ dtype: this.#mean.dtype }), this.#mean), this.#std);
      return normalised.to({ dtype: this.dtype }).permute([0, 3, 1, 2]);
    });
  }

  #paint(index: number, { width, height }: Sample, pixels: Uint8Array, mirrored: boolean): void {
    const canvas = this.#canvases.subarray(index * this.#blank.length);
    if (width < this.width || height < this.height) canvas.set(this.#blank);
    for (let y = 0; y < height; y++) {
      const row = pixels.subarray(3 * width * y, 3 * width * (y + 1));
      if (mirrored) writeMirrored(row, canvas, 3 * this.width * y);
      else canvas.set(row, 3 * this.width * y);
    }
  }
}

function writeMirrored(row: Uint8Array, canvas: Uint8Array, start: number): void {
  for (let from = row.length - 3, to = start; from >= 0; from -= 3, to += 3) {
    canvas[to] = row[from];
    canvas[to + 1] = row[from + 1];
    canvas[to + 2] = row[from + 2];
  }
}
